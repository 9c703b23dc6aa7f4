import shutil

from tests.support.programs import wait_for
from tests.tap_eventhub.pipeline import numbered


def test_expired_events_fail_until_the_gap_is_accepted(hub, pipeline):
    hub.add(0, numbered(range(3)))
    pipeline.load()
    hub.add(0, numbered(range(3, 10)))
    hub.add(1, numbered(range(10, 12)))
    hub.expire(0, before=8)
    hub.expire(1, before=2)  # and so it is empty again
    spans = "7 events expired unread (partition 0, 3 to 7, partition 1, 0 to 1)"
    pipeline.fail(spans, "accept_gaps")
    assert pipeline.audit("error_kind") == "incomplete"  # a full refresh would pass over them
    assert pipeline.ids() == [0, 1, 2]
    pipeline.load(accept_gaps=True)
    assert pipeline.ids() == [0, 1, 2, 8, 9]
    assert spans in pipeline.audit("note")
    pipeline.load()
    assert pipeline.audit("note") is None


def test_events_that_expire_under_an_open_link_fail_and_compacted_ones_do_not(hub, pipeline):
    hub.add(0, numbered(range(20)))
    hub.compact(0, [2, 3, 5])
    hub.allowance = 5
    running = pipeline.start()
    pipeline.wait_for_ids([0, 1, 4, 6, 7])
    hub.expire(0, before=15)
    hub.allowance = None
    running.failed("7 events expired unread (partition 0, 8 to 14)")
    assert pipeline.state["bookmarks"]["sales"]["positions"]["0"] == 7


def test_compacted_hub_may_lose_its_first_and_last_events(hub, pipeline):
    hub.add(0, numbered(range(8)))
    hub.expire(0, before=3)
    hub.compact(0, [7])
    pipeline.state = {"bookmarks": {"sales": {"positions": {"0": 0}}}}
    running = pipeline.start(compacted=True, skips_time=True)
    pipeline.wait_for_ids([3, 4, 5, 6])
    running.time_out_each_link()
    running.ok()
    assert (pipeline.ids(), pipeline.audit("note")) == ([3, 4, 5, 6], None)
    assert (pipeline.audit("proof"), pipeline.audit("verified")) == ("none", False)  # silence is no end signal


def test_bookmark_past_the_end_fails_and_is_accepted_only_where_no_event_would_hide(hub, pipeline):
    hub.add(0, numbered(range(3)))
    pipeline.load()
    hub.add(0, numbered([3]))
    pipeline.state["bookmarks"]["sales"]["positions"]["0"] = 5000
    pipeline.fail("partition 0 is 5,000, past its last event, 3", "accept_gaps")
    pipeline.load(accept_gaps=True)
    assert pipeline.ids() == [0, 1, 2, 3]
    assert "5,000" in pipeline.audit("note")
    created = hub.created
    hub.recreate()
    hub.created = created  # the same hub, whose numbers went back
    hub.add(0, numbered([4]))
    pipeline.start(accept_gaps=True).wait()[1].failed("now ends at 0", "up to 3", "new table")


def test_recreated_hub_fails_though_its_numbers_fit(hub, pipeline):
    hub.add(0, numbered(range(2)))
    running = pipeline.start(follow=True)
    pipeline.wait_for_ids(range(2))
    with hub.lock:
        hub.recreate()
        hub.add(0, numbered(range(2, 6)))
    running.failed("recreated", "0 to 1", "accept_gaps")
    assert pipeline.ids() == [0, 1]
    running = pipeline.start(follow=True, accept_gaps=True)
    pipeline.wait_for_ids(range(6))
    with hub.lock:
        hub.recreate()
        hub.add(0, numbered([6]))
    pipeline.wait_for_ids(range(7))
    running.stop()
    assert pipeline.audit("note").startswith("Accepted 2 gap(s)")
    pipeline.state = {}
    pipeline.load()
    assert pipeline.ids() == list(range(7))


def test_lost_state_or_table_hides_no_missing_events(hub, pipeline):
    hub.add(0, numbered(range(3)))
    pipeline.load()
    hub.add(0, numbered(range(3, 8)))
    hub.expire(0, before=6)
    pipeline.state = {}
    pipeline.start().wait()[1].failed("partition 0, 3 to 5", "allow_gap")
    assert pipeline.ids() == [0, 1, 2]
    pipeline.load(target={"streams": {"sales": {"allow_gap": True}}})
    assert pipeline.ids() == [0, 1, 2, 6, 7]
    assert "partition 0, 3 to 5" in pipeline.audit("note")
    shutil.rmtree(pipeline.lakehouse.delta("sales").table_uri.removeprefix("file://"))
    pipeline.start().wait()[1].failed("there is no", "without its state")
    assert pipeline.audit("error_kind") == "reload_required"
    pipeline.state = {}
    pipeline.load()
    assert pipeline.ids() == [6, 7]


def test_dropped_and_silent_connections_repeat_and_lose_nothing(hub, pipeline):
    hub.add(0, numbered(range(1000)))
    hub.allowance = 450
    running = pipeline.start(skips_time=True, poll_seconds=1e6)
    for fault, allowance in ((hub.drop_connections, 300), (hub.go_silent, None)):
        wait_for(lambda: hub.allowance == 0, "the events")
        with hub.lock:
            fault()
            hub.allowance = allowance
    wait_for(lambda: "nothing came for" in running.log() or running.skip_a_minute(), "the silence to be noticed")
    running.ok()
    assert pipeline.ids() == list(range(1000))
    assert pipeline.audit("rows_transferred") == 1000  # so the tap itself sent none twice


def test_link_that_stays_silent_ends_the_run_and_keeps_what_came(hub, pipeline):
    hub.add(0, numbered(range(10)))
    hub.allowance = 4
    running = pipeline.start(max_retries=1, skips_time=True)
    pipeline.wait_for_ids(range(4))
    running.time_out_each_link()
    running.failed("partition 0, with 6 events to go", "after 2 tries")
    assert pipeline.ids() == [0, 1, 2, 3]
