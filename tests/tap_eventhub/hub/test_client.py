"""The client's private names. An upgrade that moves one fails here, or in every other test."""

import threading
import time
from types import SimpleNamespace

from tap_eventhub.hub.links import Link
from tests.support.programs import wait_for
from tests.tap_eventhub.pipeline import client_of, numbered


def test_one_thread_reads_a_link_and_waits_for_only_a_few_events(hub):
    hub.add(0, numbered(range(100)))
    before = set(threading.enumerate())
    reading = client_of(hub).read("0", 4, threading.Event())
    assert [event.sequence for event in next(filter(None, reading))] == list(range(5, 13))
    assert ["process_request" in thread.name for thread in set(threading.enumerate()) - before] == [True]  # the hub's


def test_wait_for_a_slow_target_is_not_taken_for_silence(hub):
    hub.add(0, numbered([0]))
    asked, may_put = threading.Event(), threading.Event()
    inbox = SimpleNamespace(put=lambda *_, **__: (asked.set(), may_put.wait(60)))
    link = Link(client_of(hub), "0", None, inbox)
    assert asked.wait(60)
    since = time.monotonic()
    assert link.stalled_seconds(last=1) <= time.monotonic() - since
    since = time.monotonic()
    link.close()
    may_put.set()
    wait_for(lambda: not hub.readers, "the link to go on, and end")
    assert link.stalled_seconds(last=1) <= time.monotonic() - since
