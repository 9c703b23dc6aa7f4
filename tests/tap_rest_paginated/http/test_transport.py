import gzip
import itertools
import re
import threading
from email.utils import formatdate
from time import time

import pytest

from lakehouse_sandbox.server import Reply
from tests.support.apis import Api, items, outcomes, run_streams, says, scripted


@pytest.mark.parametrize(
    ("auth", "header", "value"),
    [
        ({"type": "bearer", "token": "abcd\n"}, "Authorization", "Bearer abcd"),
        ({"type": "basic", "username": "ann", "password": "pä:ss"}, "Authorization", "Basic YW5uOnDDpDpzcw=="),
        ({"type": "api_key", "key": "abcd"}, "X-API-Key", "abcd"),
        ({"type": "api_key", "key": "a&b=", "name": "code", "location": "query"}, None, "a&b="),
    ],
)
def test_every_page_is_signed(tap, tmp_path, auth, header, value):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login someone password else")
    api = Api("next_url", items(25))
    tap.run(api, auth=auth, env={"NETRC": str(tmp_path / "netrc")}).ok()
    assert [one.headers[header] if header else one.params["code"] for one in api.requests] == [value] * 3


def test_header_cannot_carry_a_second_line(tap):
    api = scripted([])
    result = tap.run(api, auth={"type": "bearer", "token": "abcd\r\nX-Evil: 1"}).failed("Authorization")
    assert not api.requests
    assert "abcd" not in result.log


def test_transient_failures_are_retried_with_growing_waits(tap):
    whole = Reply({"results": items(3)})
    faults = [Reply(status=status) for status in (429, 500, 502, 503, 504)]
    faults += [Reply(whole.body, cut_after=20), Reply(b'{"results": [{"id": 1}, {"i'), Reply(b"")]
    result = tap.run(scripted(*faults, whole), max_retries=8, backoff_seconds=0.004).ok()
    assert result.records == items(3)
    waits = [float(wait) for wait in re.findall(r"again in ([\d.]+) s", result.log)]
    assert len(waits) == 8
    assert waits == sorted(waits)
    assert waits[-1] >= 0.5


def test_timeout_is_retried(tap):
    turns, done = itertools.count(), threading.Event()
    result = tap.run(lambda _: (next(turns) or done.wait(120)) and Reply(items(2)), timeout_seconds=0.5, max_retries=20)
    done.set()
    assert result.ok().records == items(2)
    assert "timed out" in result.log


def test_retries_are_bounded(tap):
    api = scripted(Reply({"detail": "down"}, 503))
    tap.run(api, max_retries=2).failed("503", "down", "max_retries")
    assert len(api.requests) == 3


def test_other_errors_are_not_retried(tap):
    apis = {status: scripted(Reply({"detail": "no"}, status)) for status in (400, 401, 403, 404, 501)}
    for status, error in zip(apis, outcomes(tap, [(api, {}) for api in apis.values()]), strict=True):
        assert says(error, f"answered {status}", "Check")
        assert len(apis[status].requests) == 1


@pytest.mark.parametrize(("form", "seconds"), [(lambda: "0.4", 0.4), (lambda: formatdate(time() + 2, usegmt=True), 1)])
def test_retry_after_is_honoured(tap, form, seconds):
    moments = []
    api = scripted(
        lambda _: moments.append(time()) or Reply(status=429, headers={"Retry-After": form()}),
        lambda _: moments.append(time()) or items(1),
    )
    tap.run(api).ok()
    assert moments[1] - moments[0] >= seconds


def test_audit_log_has_the_kind_of_each_failure(tap, lakehouse):
    done = threading.Event()
    cases = {
        "busy": (scripted(Reply(status=429)), "source_unavailable"),
        "broken": (scripted(Reply(status=503)), "source_unavailable"),
        "cut": (scripted(Reply(items(3), cut_after=20)), "source_unavailable"),
        "hangs": (lambda _: done.wait(120) and Reply([]), "source_unavailable"),
        "unknown_user": (scripted(Reply(status=401)), "access_denied"),
        "no_right": (scripted(Reply(status=403)), "access_denied"),
        "typo": (scripted(Reply(status=404)), "configuration"),
        "short": (scripted({"count": 5, "next": None, "results": items(3)}), "incomplete"),
        "odd": (scripted({"error": "no"}), None),
    }
    sent = run_streams(tap, {name: (api, {}) for name, (api, _) in cases.items()}, max_retries=0, timeout_seconds=2)
    done.set()
    lakehouse.load(sent.out).failed()
    found = {row["stream"]: (row["execution_status"], row["error_kind"]) for row in lakehouse.audit()}
    assert found == {name: ("Failed", kind) for name, (_, kind) in cases.items()}


def test_wait_past_the_limit_is_refused(tap):
    tap.run(scripted(Reply(status=429, headers={"Retry-After": "86400"}))).failed("86,400", "max_wait_seconds")


def test_response_past_the_limit_is_refused(tap):
    bomb = Reply(gzip.compress(b" " * (3 << 20)), headers={"Content-Encoding": "gzip"})
    tap.run(scripted(bomb), max_response_mb=2).failed("more than 2 MB", "max_response_mb")
    tap.run(scripted(Reply(b"[" * 100_000))).failed("nested too deeply")


def test_redirects_are_bounded(tap):
    tap.run(scripted(Reply(status=302, headers={"Location": "/items"}))).failed("redirects more than")


def test_body_with_a_byte_order_mark(tap):
    assert tap.run(scripted(Reply('\ufeff[{"name": "é"}]'.encode()))).ok().records == [{"name": "é"}]


def test_secret_that_the_api_echoes_is_redacted_under_any_name(tap):
    secrets = {
        "headers": {"DD-Thing": "s3cr3t-header"},
        "auth": {"type": "basic", "username": "s3cr3t-u", "password": "X"},
    }
    api = scripted(lambda request: Reply([request.target, request.headers["DD-Thing"], "s3cr3t-u"], 401))
    assert "s3cr3t" not in repr(tap.run(api, {"params": {"user_key": "s3cr3t-param"}}, **secrets).failed("401"))


def test_rate_limit_reset_is_waited_for(tap):
    limited = Reply(status=403, headers={"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(time()))})
    assert tap.run(scripted(limited, items(1))).ok().records == items(1)


def test_half_a_surrogate_pair_is_not_taken_for_a_cut_off_body(tap):
    api = scripted([{"text": "cut \ud83d"}])
    tap.run(api).failed("surrogate pair")
    assert len(api.requests) == 1
