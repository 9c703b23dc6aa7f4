"""The stream contract, in process: what a stream yields, and the Singer messages that come of it."""

import json
from types import SimpleNamespace

import pytest

from lakehouse_kit import (
    Bookmark,
    Checkpoint,
    ConnectorError,
    Failure,
    LakehouseStream,
    Mode,
    Proof,
    ReplaceChildren,
    Report,
    Restart,
    Rows,
    State,
    StreamState,
)


def bookmarks(state):
    return {name: entry.get("replication_key_value") for name, entry in state["bookmarks"].items()}


def states(result):
    return [message["value"] for message in result.messages if message["type"] == "STATE"]


def shop(count):
    """`count` orders with two lines each, of which those since the bookmark come."""

    def get_blocks(self):
        orders = [{"id": number, "at": number} for number in range(self.bookmark or 0, count)]
        for child in self.children:
            yield Rows(child, [{"id": 2 * order["id"] + line} for order in orders for line in (0, 1)])
        yield orders

    return get_blocks


def test_child_of_an_incremental_parent_is_upserted(sync, lakehouse):
    first = sync(shop(25), children=["lines"], replication_key="at").ok()
    second = sync(shop(25), first.state, children=["lines"], replication_key="at").ok()
    assert (second.receipt("lines")["mode"], second.receipt("lines")["rows"]) == ("changes", 2)
    for result in (first, second):
        lakehouse.load(result.out).ok()
    assert lakehouse.ids("lines") == list(range(50))


def test_newly_selected_child_gets_the_children_of_all_parents(sync):
    settings = {"children": ["lines", "notes"], "replication_key": "at"}
    first = sync(shop(5), deselected=["orders", "notes"], **settings).ok()
    assert bookmarks(first.state) == {"lines": 4}
    second = sync(shop(7), first.state, deselected=["orders"], **settings).ok()
    assert (second.receipt("notes")["rows"], bookmarks(second.state)) == (14, {"lines": 6, "notes": 6})
    third = sync(shop(9), second.state, deselected=["orders", "notes"], **settings).ok()
    assert (third.receipt("lines")["rows"], bookmarks(third.state)) == (6, {"lines": 8, "notes": 6})
    assert sync(shop(9), third.state, deselected=["orders"], **settings).receipt("notes")["rows"] == 6


def yielding(*blocks):
    return lambda self: iter([[{"id": at, "at": at} for at in block] for block in blocks])


def from_bookmark(value):
    return {"bookmarks": {"orders": {"replication_key": "at", "replication_key_value": value}}}


@pytest.mark.parametrize("blocks", [[[5, 9], [7]], [[9, 7]], [[5], [], [9], [9, 8]]])
@pytest.mark.parametrize("start", [None, 3])
def test_stream_that_is_not_sorted_as_it_claims_fails_and_takes_its_bookmark_back(sync, blocks, start):
    result = sync(yielding(*blocks), from_bookmark(start), replication_key="at", is_sorted=True)
    assert result.code == 1
    assert "unset is_sorted" in result.receipt("orders")["error"]
    last_checkpoint = states(result)[-2]
    assert last_checkpoint["bookmarks"]["orders"]["extract"]["status"] == "running"
    assert bookmarks(last_checkpoint) == bookmarks(result.state) == {"orders": start}


def test_sorted_stream_may_start_before_its_bookmark_and_checkpoints_after_each_block(sync):
    result = sync(yielding([2, 2], [4], [4, 6]), from_bookmark(3), replication_key="at", is_sorted=True).ok()
    assert [bookmarks(state)["orders"] for state in states(result)] == [3, 3, 4, 6, 6]


@pytest.mark.parametrize(("hold_back", "saved"), [(lambda highest: highest - 2, 7), (lambda highest: None, 3)])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_next_bookmark_says_where_the_next_run_resumes(sync, hold_back, saved, is_sorted):
    attributes = {"next_bookmark": staticmethod(hold_back), "is_sorted": is_sorted}
    result = sync(yielding([5], [9]), from_bookmark(3), replication_key="at", **attributes).ok()
    assert bookmarks(result.state) == {"orders": saved}


def test_bookmark_order_compares_other_formats(sync):
    order = staticmethod(lambda value: value.split("/")[::-1])
    result = sync(yielding(["02/2025", "11/2024"]), replication_key="at", bookmark_order=order).ok()
    assert bookmarks(result.state) == {"orders": "02/2025"}


@pytest.mark.parametrize("value", [4, None])
def test_bookmark_that_the_stream_yields_overrules_its_rows(sync, value):
    def get_blocks(self):
        yield Bookmark(self, value)
        yield [{"id": 1, "at": 9}, {"id": 2, "at": "no order"}]

    assert bookmarks(sync(get_blocks, from_bookmark(3), replication_key="at").ok().state) == {"orders": value}


class CursorState(StreamState, frozen=True, kw_only=True):
    cursor: int | None = None


def test_state_is_typed_and_saved_only_at_a_checkpoint(sync):
    def get_blocks(self):
        start = self.saved_state.cursor
        yield from ([{"id": 1}], State(self, CursorState(cursor=start + 1)), Checkpoint())
        yield from ([{"id": 2}], State(self, CursorState(cursor=start + 2)))
        raise ConnectorError("the source has gone.")

    attributes = {"state_class": CursorState, "mode": Mode.CHANGES}
    result = sync(get_blocks, {"bookmarks": {"orders": {"cursor": 5, "other": 1}}}, **attributes)
    entry = result.state["bookmarks"]["orders"]
    assert (result.code, entry["cursor"], entry["other"]) == (1, 6, 1)
    result = sync(get_blocks, {"bookmarks": {"orders": {"cursor": "five"}}}, **attributes)
    assert "its bookmark cannot be read" in result.receipt("orders")["error"]


def test_child_that_is_selected_later_gets_all_rows_of_a_parent_with_a_state_of_its_own(sync):
    def lines_read(count, state, deselected):
        def get_blocks(self):
            numbers = range(self.saved_state.cursor or 0, count)
            yield Rows(self.children[0], [{"id": number} for number in numbers])
            yield State(self, CursorState(cursor=count))

        attributes = {"state_class": CursorState, "mode": Mode.CHANGES}
        result = sync(get_blocks, state, children=["lines"], deselected=deselected, **attributes).ok()
        return result.state, [record["id"] for record in result.records]

    state = None
    for count, deselected, expected in (
        (2, ["lines"], []),
        (3, [], [0, 1, 2]),
        (4, [], [3]),
        (5, ["orders"], [4]),
        (6, ["orders"], [5]),
        (7, [], list(range(7))),
    ):
        state, lines = lines_read(count, state, deselected)
        assert lines == expected


def test_child_with_a_replication_key_of_its_own_gets_the_children_of_all_parents(sync):
    def get_blocks(self):
        self.children[0].replication_key = "id"
        yield from shop(len(runs) + 2)(self)

    runs = []
    for deselected in (["lines"], [], []):
        state = runs[-1].state if runs else None
        runs.append(sync(get_blocks, state, children=["lines"], deselected=deselected, replication_key="at").ok())
    assert [run.receipt("lines")["rows"] for run in runs[1:]] == [6, 4]
    assert bookmarks(runs[-1].state) == {"orders": 3, "lines": 7}


def test_bookmark_needs_no_replication_key(sync):
    def get_blocks(self):
        yield Bookmark(self, (self.bookmark or 0) + 1)

    first = sync(get_blocks, children=["lines"], mode=Mode.CHANGES).ok()
    second = sync(get_blocks, first.state, children=["lines"], mode=Mode.CHANGES).ok()
    assert bookmarks(second.state) == {"orders": 2, "lines": 2}


def test_partial_read_saves_nothing_and_proves_nothing_for_its_children(sync):
    def get_blocks(self):
        yield from shop(9)(self)
        yield Report(self, partial=True)

    result = sync(get_blocks, children=["lines"], replication_key="at").ok()
    assert bookmarks(result.state) == {"orders": None, "lines": None}
    assert (result.receipt("lines")["status"], result.receipt("lines")["proof"]) == ("partial", "none")


def test_assigning_partial_fails_the_stream(sync):
    def get_blocks(self):
        self.partial = True
        yield [{"id": 1}]

    assert sync(get_blocks).receipt("orders")["status"] == "failed"


def test_child_proves_no_more_than_its_unselected_parent(sync):
    def get_blocks(self):
        yield from shop(1)(self)
        yield from (Report(self, proof=Proof.NONE), Report(self.children[0], source_rows=2))

    assert sync(get_blocks, children=["lines"], deselected=["orders"]).receipt("lines")["proof"] == "none"


def test_records_that_post_process_leaves_out_count_as_read(sync):
    attributes = SimpleNamespace(
        get_records=lambda self, context: [{"id": number} for number in range(4)],
        post_process=lambda self, record: record if record["id"] else None,
        source_rows=4,
    )
    receipt = sync(LakehouseStream.get_blocks, **vars(attributes)).ok().receipt("orders")
    assert (receipt["rows"], receipt["filtered"], receipt["proof"]) == (3, 1, "source_count")


def statuses(result):
    return [result.receipt(name)["status"] for name in ("orders", "lines", "notes")]


def test_failure_fails_only_the_children_that_it_names(sync):
    def get_blocks(self):
        lines, _ = self.children
        yield Failure(ConnectorError("no grant."), [lines])
        assert not lines.is_active
        yield from shop(1)(self)

    result = sync(get_blocks, children=["lines", "notes"])
    assert (result.code, statuses(result)) == (1, ["complete", "failed", "complete"])
    assert (result.receipt("lines")["error"], result.receipt("lines")["rows"]) == ("Stream 'lines': no grant.", 0)


@pytest.mark.parametrize(("isolates", "others"), [(False, "failed"), (True, "complete")])
def test_error_in_writing_a_child_fails_its_group_unless_children_are_isolated(sync, isolates, others):
    config = {"stream_maps": {"lines": {"share": "1 / id"}}}
    result = sync(shop(1), config=config, children=["lines", "notes"], isolates_children=isolates)
    assert (result.code, statuses(result)) == (1, [others, "failed", others])
    assert result.receipt("lines")["error"].startswith("Stream 'lines': a stream map failed")


def test_restart_closes_one_extract_and_opens_another(sync):
    def get_blocks(self):
        yield from ([{"id": 1, "at": 5}], Restart(self, Mode.SNAPSHOT), [{"id": 1}, {"id": 2}])

    result = sync(get_blocks, replication_key="at").ok()
    receipts = [state["bookmarks"]["orders"]["extract"] for state in states(result)]
    assert [(one["mode"], one["status"], one["rows"]) for one in receipts] == [
        ("changes", "running", 0),
        ("changes", "complete", 1),
        ("snapshot", "running", 0),
        ("snapshot", "complete", 2),
    ]
    assert [bookmarks(state)["orders"] for state in states(result)] == [None, 5, 5, None]


def test_reread_parents_go_in_one_state_ahead_of_their_children(sync):
    def get_blocks(self):
        yield ReplaceChildren(self.children[0], [{"order_id": 0}])
        yield from shop(1)(self)

    result = sync(get_blocks, children=["lines"], replication_key="at").ok()
    parents = [state["bookmarks"]["lines"]["extract"].get("parents") for state in states(result)]
    assert parents == [None, [{"order_id": 0}], None]
    assert [message["type"] for message in result.messages[:3]] == ["STATE", "STATE", "SCHEMA"]


def test_extract_after_a_restart_has_metrics_too(sync, caplog):
    def get_blocks(self):
        yield from ([{"id": 1, "at": 5}], Restart(self, Mode.SNAPSHOT), [{"id": 1}, {"id": 2}])

    caplog.set_level("INFO")
    sync(get_blocks, replication_key="at").ok()
    points = [json.loads(line.removeprefix("METRIC: ")) for line in caplog.messages if line.startswith("METRIC")]
    assert [point["value"] for point in points if point["metric"] == "record_count"] == [1, 2]


def test_field_that_a_stream_deselects_in_its_own_metadata_does_not_land_without_a_catalog(sync):
    def metadata(self):
        mapping = LakehouseStream.metadata.fget(self)
        mapping["properties", "at"].selected = False
        return mapping

    schema = {"type": "object", "properties": {"id": {}, "at": {}}}
    assert sync(yielding([1]), schema=schema, metadata=property(metadata)).ok().records == [{"id": 1}]


@pytest.mark.parametrize("select", [["*.*", "!orders.ssn"], ["orders.name"]])
def test_meltano_select_applies_to_a_declared_schema_with_no_catalog(sync, monkeypatch, select):
    def get_blocks(self):
        yield [{"id": 1, "name": "Ann", "ssn": "123"}]

    monkeypatch.setenv("MELTANO_EXTRACT__SELECT", json.dumps(select))
    schema = {"type": "object", "properties": {name: {} for name in ("id", "name", "ssn")}}
    messages = sync(get_blocks, schema=schema).ok().messages
    assert [message["record"] for message in messages if message["type"] == "RECORD"] == [{"id": 1, "name": "Ann"}]
