import random
import subprocess
import time

import psutil

from tests.support.programs import PIPES, finish, wait_for
from tests.tap_eventhub.pipeline import Pipeline, numbered


def pairs(ids):
    """Two rows an event, so that a commit in the middle of one would show."""
    return [b'[{"id": %d}, {"id": %d}]' % (2 * number, 2 * number + 1) for number in ids]


def test_kills_and_lost_state_leave_each_event_once(hub, pipeline):
    chance, events, bad = random.Random(6), 0, 0
    rounds = [(["target"], False), (["tap"], True), (["tap", "target"], False), (["target"], True)]
    for victims, loses_state in rounds:
        running = pipeline.start(follow=True, poll_seconds=1)
        landed = len(pipeline.ids())

        def has_more():
            nonlocal events, bad
            hub.add(chance.randrange(2), [*pairs(range(events, events + 10)), b"{"])
            events, bad = events + 10, bad + 1
            time.sleep(0.02)
            return len(pipeline.ids()) > landed  # noqa: B023

        wait_for(has_more, "a commit")
        for _ in range(chance.randrange(8)):
            has_more()
        for victim in victims:
            getattr(running, victim).kill()
        has_more()  # a tap learns that its target is gone when it next writes
        running.tap.terminate()
        running.wait()
        if loses_state:
            pipeline.state = {}
    pipeline.load()
    assert pipeline.ids() == list(range(2 * events))
    assert len(pipeline.rows("sales_undecodable")) == bad
    statuses = [row["execution_status"] for row in pipeline.lakehouse.audit() if row["stream"] == "sales"]
    assert statuses == ["Failed"] * len(rounds) + ["Succeeded"]


def test_two_runs_with_their_own_share_and_state_write_one_table(hub, pipeline, lakehouse):
    hub.add_partition()
    other = Pipeline(hub, lakehouse)
    other.processes = pipeline.processes
    runs = [pipeline.start(follow=True, partitions=[0, 2]), other.start(follow=True, partitions=["1", "2"])]
    wait_for(lambda: len(hub.readers) == 4, "both runs")
    for number in range(60):
        hub.add(number % 3, pairs([number]))
        time.sleep(0.04)
    pipeline.wait_for_ids(range(120))
    for running in runs:
        running.stop()
    assert pipeline.ids() == list(range(120))
    assert sum(row["rows_inserted"] for row in lakehouse.audit()) == 120
    assert [list(one.state["bookmarks"]["sales"]["positions"]) for one in (pipeline, other)] == [["0", "2"], ["1", "2"]]


def test_tap_stops_reading_while_its_target_does(hub, pipeline):
    hub.add(0, numbered([0]) * 25_000)
    tap = subprocess.Popen(pipeline.command(), **PIPES)
    pipeline.processes.append(tap)
    wait_for(lambda: hub.delivered, "the first events")
    process, progress = psutil.Process(tap.pid), []

    def is_blocked():  # it has neither received nor computed anything in ten polls
        progress.append((hub.delivered, process.cpu_times().user))
        return progress[-10:].count(progress[-1]) == 10 and process.status() == psutil.STATUS_SLEEPING

    wait_for(is_blocked, "the tap to block on its output")
    assert hub.delivered < 12_000
    result = finish(tap).ok()
    assert result.out.count(b'"RECORD"') == hub.delivered == 25_000
