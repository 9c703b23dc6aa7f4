"""The deadline of a response, and the memory that it may take."""

import gzip
import json
import socketserver
import threading
import tracemalloc
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakehouse_kit import decode_json
from lakehouse_kit.config.settings import parse_settings
from lakehouse_sandbox.server import Reply
from tap_rest_paginated.http.memory import MemoryBudget, Reservation
from tap_rest_paginated.settings import TapSettings
from tests.support.apis import items, outcome, routed, says, scripted
from tests.support.programs import run

SMALL = {"max_memory_mb": 100}  # leaves 15 MB for responses
# The kernel counts the memory of the process that starts a program as that program's own, so it must be a small one.
PEAK = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"


@contextmanager
def trickling(start):
    """A server that sends `start`, and then one more byte at a time for ever."""
    done = threading.Event()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                self.request.recv(65536)
                self.request.sendall(start)
                while not done.wait(0.02):
                    self.request.sendall(b"0")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            done.set()
            server.shutdown()


OK = b"HTTP/1.1 200 OK\r\n"
DEADLINE = {"max_response_seconds": 0.2}


@pytest.mark.parametrize(
    "start", [OK + b"X-Slow: ", OK + b"Content-Length: 99999\r\n\r\n", OK + b"Transfer-Encoding: chunked\r\n\r\n"]
)
def test_response_that_trickles_ends_at_its_deadline(tap, start):
    with trickling(start) as url:
        result = tap.run(url, **DEADLINE).failed("no whole response in 0.2 s", "max_response_seconds")
    assert "Trying again" not in result.log


def test_deadline_follows_the_timeout():
    config = {"base_url": "http://api", "streams": [{"name": "items"}]}
    found = [parse_settings(TapSettings, config | more).deadline_seconds for more in ({}, {"timeout_seconds": 600})]
    assert found == [300, 3000]


def test_deadline_covers_tokens_and_proxies(tap, host):
    api = host(scripted([]))
    with trickling(OK + b"X-Slow: ") as slow:
        auth = {"type": "oauth2_client_credentials", "client_id": "me", "token_url": f"{slow}/token"}
        tap.run(api, auth=auth, **DEADLINE).failed("/token", "no whole response")
        secure = api.replace("http", "https")
        tap.run(secure, proxy_url=slow, **DEADLINE).failed("no whole response")
        entra = {"type": "entra_service_principal", "tenant_id": "t", "client_id": "me", "client_secret": "s3cr3t"}
        entra |= {"resource": "api://x", "authority_host": secure}
        result = tap.run(api, auth=entra, proxy_url=slow, **DEADLINE).failed("Entra ID gave no token", "timed out")
        assert "Trying again" not in result.log


def zipped(body):
    return Reply(gzip.compress(body, 1), headers={"Content-Encoding": "gzip"})


def empty_objects(count):
    return b"[" + b"{}," * (count - 1) + b"{}]"


def test_small_download_of_many_values_is_refused_within_the_memory_limit(tap):
    bomb = zipped(empty_objects(10_000_000))
    apps = {"items": scripted(bomb), "parents": scripted(items(17)), "lines": scripted(bomb)}
    streams = [{"name": "items"}, {"name": "parents"}, {"name": "lines", "parent": "parents", "path": "lines/{id}"}]
    command = tap.command(routed(apps), streams=streams, max_concurrency=8)
    result = run([command[0].with_name("python"), "-c", PEAK, *command])
    assert result.log.count("past 500 MB. Ask for smaller pages, or raise max_memory_mb.") == 2
    assert int(result.out.splitlines()[-1]) < 250 << 10
    assert len(apps["items"].requests) == 1


def test_limit_counts_values_and_rows_in_a_replay_too(tap, host, tmp_path):
    prose = [{"id": number, "text": '{"a": [1.5, {}]}, ' * 60} for number in range(2001)]
    refused = {"objects": empty_objects(60_001), "plain": b"[" + b"1," * 60_000 + b"1]", "lines": b"{}\n" * 60_001}
    apps = {name: scripted(zipped(body)) for name, body in refused.items()} | {"prose": scripted(prose)}
    url, common = host(routed(apps)), {"streams": [{"name": name} for name in apps], "raw_uri": str(tmp_path / "raw")}
    assert tap.run(url, **common).ok().out.count(b'"RECORD"') == 3 * 60_001 + 2001
    for result in (tap.run(url, replay="latest", **common, **SMALL), tap.run(url, **common, **SMALL)):
        assert outcome(result, "prose") == prose
        assert all(says(outcome(result, name), "past 100 MB", "max_memory_mb") for name in refused)


def test_children_that_do_not_fit_together_wait_for_their_turn(tap):
    def wide(request):
        return Reply([{"id": request.path.rpartition("/")[2], "text": "x" * 1_000_000}])

    apps = {"items": scripted(items(12)), "lines": scripted(wide), "notes": scripted(wide)}
    streams = [{"name": "items"}, {"name": "lines", "parent": "items", "path": "lines/{id}"}]
    streams.append({"name": "notes", "parent": "lines", "path": "notes/{id}"})
    result = tap.run(routed(apps), streams=streams, max_concurrency=4, max_memory_mb=130).ok()
    for name in ("lines", "notes"):
        assert [row["id"] for row in outcome(result, name)] == [str(number) for number in range(1, 13)]
        assert len(apps[name].requests) == 12


def test_token_response_has_a_small_limit(tap, host):
    url = host(scripted(zipped(empty_objects(1_000_000))))
    auth = {"type": "oauth2_client_credentials", "client_id": "me", "token_url": f"{url}/token"}
    tap.run(url, auth=auth).failed("/token answered with more than 1 MB")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=8) | st.dictionaries(st.text(), inner, max_size=12),
    max_leaves=20,
)


@settings(max_examples=40)
@given(JSON, st.sampled_from([30_000, 300_000]), st.booleans())
def test_estimate_is_no_less_than_the_memory_that_parsing_takes(value, size, escaped):
    one = json.dumps(value, ensure_ascii=escaped, separators=(",", ":")).encode()
    text, reservation = b"[" + b",".join([one] * (size // len(one) + 1)) + b"]", Reservation(MemoryBudget(150), "")
    reservation.add_json(text)
    tracemalloc.start()
    try:
        parsed = decode_json(text)
        taken = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert parsed
    assert taken <= 1.1 * reservation.size
