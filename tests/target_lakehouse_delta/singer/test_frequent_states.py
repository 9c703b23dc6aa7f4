"""A tap that sends a STATE after every record."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit import ConnectorError
from lakehouse_kit.protocol.frequent_states import thin_states
from lakehouse_kit.with_receipts.tap_state import show_same_streams
from target_lakehouse_delta.singer.messages import MessageReader, RecordBlock
from target_lakehouse_delta.singer.parallel import ParallelRecordReader
from tests.support.programs import BIN, run
from tests.support.singer import activate, as_bytes, receipt, record, schema, state


def with_states(ids, value=lambda number: {"bookmarks": {"items": {"id": number}}}):
    return [[record({"id": number}), state(value(number))] for number in ids]


def events(messages):
    """Each record with its line number, and each other message."""
    found = []
    for one in messages:
        is_block = isinstance(one, RecordBlock)
        found += (
            zip(one.records.lines, one.records.texts(), strict=True) if is_block else [(one.type, bytes(one.value))]
        )
    return found


def read(chunks):
    reader = ParallelRecordReader(keep_times=False, skips_states=True)
    return events(message for chunk in [*chunks, b""] for message in reader.read_ahead(chunk, None))


OTHERS = [record({"type": "STATE"}), activate(1), b"\n", state(None), receipt("running", 3)]


@given(st.lists(st.lists(st.integers(0, 90) | st.sampled_from(OTHERS), min_size=1, max_size=4), max_size=3))
def test_only_states_are_skipped_and_never_the_last_or_a_receipt(drawn):
    chunks = [as_bytes([with_states(range(one)) if isinstance(one, int) else one for one in parts]) for parts in drawn]
    expected, found = events(MessageReader(keep_times=False).read(b"".join(chunks))), read(chunks)
    remaining = iter(expected)
    assert all(event in remaining for event in found)  # in the same order
    assert found[-1:] == expected[-1:]
    for needed in (lambda event: event[0] != "STATE", lambda event: b"extract" in event[1]):
        assert list(filter(needed, found)) == list(filter(needed, expected))


@pytest.mark.parametrize("broken", ['{"type": "STATE", "value": {"id": ' + record('{"id": 1}'), '{"type": "STATE"}'])
def test_broken_state_is_not_skipped(broken):
    assert len(read([as_bytes(with_states(range(200)))])) == 202
    with pytest.raises(ConnectorError, match="Line 201 "):
        read([as_bytes([with_states(range(100)), broken, with_states(range(100))])])


@pytest.mark.parametrize(
    ("value", "is_thinned"),
    [
        (lambda number: {"id": number}, True),
        (lambda number: {"items": {"starting_replication_value": None, "replication_key_value": str(number)}}, True),
        (lambda number: {"currently_syncing": "items", "id": number}, True),
        (lambda number: {"currently_syncing": "parent" if number == 50 else "items"}, False),
        (lambda number: {"currently_syncing": "parent"} if number == 50 else {}, False),
        (lambda number: {"bookmarks": {"parent": {"starting_replication_value": None} if number == 50 else {}}}, False),
    ],
)
def test_wrapper_sees_each_state_that_may_show_a_parent(value, is_thinned):
    assert bool(thin_states(as_bytes(with_states(range(100), value)), show_same_streams)) == is_thinned


def test_error_names_the_line_in_the_input(lakehouse):
    rows = with_states([*range(30_000), "bad", *range(100)])
    lakehouse.load(schema(), rows).failed("line 60002:", "'id'")


def test_wrapped_tap_lands_every_row_and_its_last_state(lakehouse, tmp_path):
    (tmp_path / "output").write_bytes(as_bytes([schema(keys=["id"]), with_states(range(5000))]))
    wrapped = run([BIN / "with-receipts", "cat", tmp_path / "output"]).ok().out
    printed = lakehouse.load(wrapped).ok().out
    assert len(wrapped.splitlines()) < 6000
    assert lakehouse.ids() == list(range(5000))
    assert json.loads(printed.splitlines()[-1])["bookmarks"] == {"items": {"id": 4999}}
