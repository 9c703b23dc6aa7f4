"""The service's errors and limits: a transient one is retried, and a refusal ends the run with its remedy."""

import subprocess
import threading
import time
from functools import partial
from itertools import cycle, repeat

import pytest
from azure.eventhub._pyamqp.utils import generate_sas_token

from lakehouse_kit import ConnectorError
from lakehouse_sandbox.hub import errors
from lakehouse_sandbox.hub.log import MAX_READERS, Reader
from tap_eventhub.hub.errors import TransientError
from tap_eventhub.hub.links import call_concurrently
from tests.support.programs import PIPES, finish, wait_for
from tests.tap_eventhub.pipeline import client_of, numbered


def open_link(hub, position=None, **settings):
    return next(client_of(hub, **settings).read("0", position, threading.Event()))


def make_request(hub, kind):
    return client_of(hub).describe() if kind == "$management" else open_link(hub)


def refusal(description):
    return errors.INVALID_SIGNATURE._replace(description=description)


@pytest.mark.parametrize("kind", ["$cbs", "$management", "attach"])
@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (errors.SERVER_BUSY, "throughput units"),
        (errors.INTERNAL_ERROR, "Run again later"),
        (errors.TIMEOUT, "Run again later"),
        (errors.EXPIRED_TOKEN, "clock"),
    ],
)
def test_passing_error_is_transient_at_every_step(hub, kind, error, remedy):
    hub.fail(kind, [error])
    with pytest.raises(TransientError, match=error.description.rstrip(".")) as caught:
        make_request(hub, kind)
    assert remedy in caught.value.remedy


@pytest.mark.parametrize(
    ("kind", "error", "remedy"),
    [
        ("$cbs", errors.INVALID_SIGNATURE, "InvalidSignature.*a key that may Listen"),
        ("$cbs", refusal("Ip has been prevented to connect to the endpoint."), "firewall"),
        ("$cbs", refusal("LocalAuthDisabled: SAS authentication is off."), "set namespace and auth"),
        ("$cbs", refusal("InvalidIssuer: Token issuer is invalid."), "tenant"),
        ("$management", errors.UNAUTHORIZED, "a key that may Listen"),
        ("$management", errors.not_found("sales"), "Check eventhub_name"),
        ("attach", errors.UNAUTHORIZED, "a key that may Listen"),
        ("attach", errors.LINK_STOLEN, "its own consumer_group"),
    ],
)
def test_refusal_is_final_and_has_its_own_remedy(hub, kind, error, remedy):
    hub.fail(kind, [error])
    with pytest.raises(ConnectorError, match=remedy):
        make_request(hub, kind)


def test_signature_that_expires_detaches_the_link_and_is_then_refused(hub):
    signature = generate_sas_token("sb://127.0.0.1/sales", "sandbox", hub.key, int(time.time()) + 3)
    key = f"SharedAccessKeyName=sandbox;SharedAccessKey={hub.key}"
    settings = {"connection_string": hub.connection_string.replace(key, f"SharedAccessSignature={signature}")}
    link = client_of(hub, **settings).read("0", None, threading.Event())
    with pytest.raises((TransientError, ConnectorError)):  # the second if a busy machine connects too late
        next(link)
        wait_for(lambda: not hub.readers, "the hub to detach the link")
        list(link)
    with pytest.raises(ConnectorError, match="Generate a new one"):
        open_link(hub, **settings)


def test_sixth_reader_of_a_partition_and_group_is_refused(hub):
    hub.groups.add("other")
    hub.readers += [Reader("$default", "0", None) for _ in range(MAX_READERS)]
    with pytest.raises(TransientError, match="maximum number of allowed receivers") as caught:
        open_link(hub)
    assert "its own consumer_group" in caught.value.remedy
    assert open_link(hub, consumer_group="other") == []


def test_position_past_the_end_is_refused(hub):
    hub.add(0, numbered(range(3)))
    assert open_link(hub, 2) == []
    with pytest.raises(TransientError, match="sequence number '3' is invalid"):
        open_link(hub, 3)


def test_calls_that_fail_are_made_again_only_while_others_succeed():
    def call(number, failures):
        if next(failures):
            raise TransientError("busy")
        return number

    def results(failures):
        return call_concurrently(
            [partial(call, number, iter(own)) for number, own in enumerate(failures)], 60, lambda: False
        )

    assert results([[number % 3 == 0, False] for number in range(40)]) == list(range(40))
    with pytest.raises(TransientError):
        results([[False], repeat(True)])


def test_run_outlasts_errors_at_sign_in_but_not_a_service_that_stays_busy(hub, pipeline):
    hub.add(0, numbered(range(3)))
    hub.fail("$cbs", [errors.SERVER_BUSY, errors.INTERNAL_ERROR, None, None, None, errors.SERVER_BUSY])
    assert pipeline.load().log.count("Connecting again") == 3
    assert (pipeline.ids(), pipeline.audit("proof")) == ([0, 1, 2], "end_signal")
    hub.fail("$cbs", repeat(errors.SERVER_BUSY))
    tap = pipeline.fail("after 2 tries", "503", "The service is busy", max_retries=1)
    assert pipeline.audit("error_kind") == "source_unavailable"
    assert "credentials" not in tap.log


def test_follower_lands_each_event_once_through_every_transient_error(hub, pipeline):
    running, sent = pipeline.start(follow=True, poll_seconds=0.2, skips_time=True), []

    def send():
        for partition in (0, 1):
            sent.append(len(sent))
            hub.add(partition, numbered(sent[-1:]))

    def outlast(words):
        wait_for(lambda: words in running.log(), words)

    send()
    pipeline.wait_for_ids(sent)

    hub.fail("$management", repeat(errors.TIMEOUT))  # the open links deliver all the while
    outlast("did not complete")
    send()
    pipeline.wait_for_ids(sent)
    wait_for(
        lambda: running.log().count("Connecting again") > 7 or running.skip_a_minute(), "more than a run's retries"
    )
    hub.fail("$management", [])
    running.skip_a_minute()

    with hub.lock:  # other readers take the places that the tap's links leave
        hub.detach_readers(errors.SERVER_BUSY)
        others = [Reader("$default", "0", None) for _ in range(MAX_READERS)]
        hub.readers += others
        send()
    outlast("allowed receivers")
    for reader in others:
        hub.release(reader)
    pipeline.wait_for_ids(sent)

    with hub.lock:
        hub.fail("$cbs", cycle([errors.INTERNAL_ERROR, *[None] * 5]))
        hub.fail("attach", [errors.SERVER_BUSY, errors.past_the_end("2", 1)])
        hub.detach_readers(errors.UNAUTHORIZED)
        send()
    pipeline.wait_for_ids(sent)
    wait_for(lambda: len(hub.readers) == 2, "one reader a partition")
    running.stop()
    assert (pipeline.ids(), pipeline.audit("rows_transferred")) == (sent, len(sent))


def test_follower_that_is_stopped_before_the_hub_answers_proves_nothing(hub, pipeline):
    hub.fail("$cbs", repeat(errors.SERVER_BUSY))
    running = pipeline.start(follow=True)
    wait_for(lambda: "Connecting again" in running.log(), "a retry")
    running.stop()
    assert (pipeline.audit("proof"), pipeline.audit("verified")) == ("none", False)


def test_connection_that_idles_out_behind_a_slow_target_loses_nothing(hub, pipeline):
    hub.idle_timeout = 2
    hub.add(0, numbered(range(12_000)))
    tap = subprocess.Popen(pipeline.command(), **PIPES)
    pipeline.processes.append(tap)
    wait_for(lambda: hub.delivered and not hub.readers, "the idle timeout")
    hub.idle_timeout = 120
    result = finish(tap).ok()
    assert "Connecting again" in result.log
    assert [record["id"] for record in result.records] == list(range(12_000))
