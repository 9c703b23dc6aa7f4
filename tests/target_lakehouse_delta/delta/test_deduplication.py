"""Incremental streams with no primary key. Most tests run the target in this process, on real tables."""

import json
import random
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit.errors import ReportedError
from lakehouse_kit.protocol.receipts import digest
from target_lakehouse_delta import coordinator, run
from target_lakehouse_delta.delta.deduplication import find_repeats
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.sink import context
from tests.support.programs import Lakehouse
from tests.support.singer import TEXT, as_bytes, extract, receipt, record, records, schema

CLOCK = count(1)


class Input(list):
    stopped_by = None


@pytest.fixture
def load(monkeypatch):
    """Runs the target with no audit log, and returns the states of `items` that it printed."""
    monkeypatch.setattr(context, "RunAuditor", lambda *_: mock.NonCallableMock())

    def load(lakehouse, messages, *, may_fail=False, **settings):
        printed = []
        monkeypatch.setattr(coordinator, "write_lines", lambda line: printed.append(json.loads(line)))
        with suppress(*[ReportedError] * may_fail):
            run.run(context.RunContext(TargetSettings(uri=lakehouse.uri, **settings)), Input([as_bytes(messages)]))
        return [state["bookmarks"]["items"] for state in printed]

    return load


def changes(rows, state=None, declared=None, **fields):
    """One extract that starts from `state`, which is a stream's entry that the target has printed."""
    fields |= {"mode": "changes", "resumes": state is not None}
    opening = receipt("running", stamp=state and state["extract"]["stamp"], **fields)
    closing = receipt("complete", len(rows), stamp={"chain": 1, "at": next(CLOCK)}, **fields)
    return [opening, declared or schema(), rows, closing]


SMALL_LISTS = st.lists(st.integers(0, 3), max_size=8)


@given(st.lists(st.integers(0, 3) | st.none(), max_size=12), SMALL_LISTS, SMALL_LISTS)
def test_each_unused_stored_row_cancels_one_equal_row(sent, stored, used):
    left, expected = Counter(stored) - Counter(used), []
    for value in sent:
        expected.append(left[value] > 0)
        left[value] -= 1
    assert find_repeats(*(pa.array(one, pa.int64()) for one in (sent, stored, used))).to_pylist() == expected


@pytest.mark.parametrize("bookmark", ["inclusive", "exclusive", "moves at the end", "offset", "offset at the end"])
def test_table_has_each_row_once_after_any_crashes(load, tmp_path, bookmark):
    """The source has many identical rows. A run may die anywhere, and any of its last states may be lost."""
    by_offset = "offset" in bookmark
    for seed in range(4):
        choose = random.Random(f"{bookmark} {seed}").choice
        lakehouse, source, state = Lakehouse(tmp_path / str(seed)), [], None
        for is_last in [False] * 6 + [True]:
            newest = source[-1][0] + (bookmark == "exclusive") if source else 0
            source += sorted((0 if by_offset else newest + choose([0, 0, 1]), choose("aab")) for _ in range(4))
            at, stamp = (state["bookmark"], state["extract"].get("stamp")) if state else (0, None)
            rows = source[at:] if by_offset else [row for row in source if row[0] >= at]
            fields = {"mode": "changes", "resumes": bool(state), "replication_key": None if by_offset else "id"}
            messages = [receipt("running", stamp=stamp, bookmark=at, **fields), schema(name=TEXT)]
            for sent, (number, name) in enumerate(rows, 1):
                messages.append(record({"id": number, "name": name}))
                is_end = sent == len(rows)
                if bookmark == "exclusive" and not is_end and rows[sent][0] == number:
                    continue
                if is_end or "at the end" not in bookmark:
                    at = len(source) - len(rows) + sent if by_offset else number + (bookmark == "exclusive")
                if is_end or choose([True, False, False]):
                    stamp = {"chain": stamp["chain"] if stamp else choose(range(256)), "at": next(CLOCK)}
                    status = "complete" if is_end else "running"
                    messages.append(receipt(status, sent, stamp=stamp, bookmark=at, **fields))
            cut = None if is_last else choose([None, choose(range(1, len(messages)))])
            printed = load(lakehouse, messages[:cut], may_fail=bool(cut), batch_size_rows=choose([1, 3, None]))
            state = choose([state, *printed[-2:]])
            stored = Counter((row["id"], row["name"]) for row in lakehouse.rows()) if lakehouse.has() else Counter()
            assert stored <= Counter(source) if cut else stored == Counter(source), seed


@pytest.mark.parametrize(
    ("declared", "values"),
    [
        ({"type": "string", "format": "date-time"}, [f"2024-01-0{day}T00:00:00.000999Z" for day in (1, 2, 3)]),
        ({"type": "string", "format": "date"}, ["2024-01-01", "2024-01-02", "2024-01-03"]),
        ({"type": "string"}, ["a", "it's" + "x" * 100, "z"]),
        ({"type": "number"}, [0.5, 10.25, 20.5]),
        ({"type": "string", "format": "singer.decimal"}, ["1.5", "10.5", "20.125"]),
        ({"type": ["integer", "null"]}, [1, None, 20]),
    ],
)
def test_only_files_that_may_have_the_replication_key_are_read(load, lakehouse, declared, values):
    def send(ids, state):
        rows = [record({"id": number, "at": values[number]}) for number in ids]
        return load(lakehouse, changes(rows, state, schema(at=declared), replication_key="at"))[-1]

    state = send([0], None)
    (oldest,) = map(Path, lakehouse.delta().file_uris())
    state = send([1], state)
    content = oldest.read_bytes()
    oldest.write_bytes(bytes(len(content) - 4) + content[-4:])  # unreadable, though it does not look damaged
    state = send([1], state)
    oldest.write_bytes(content)
    send([1, 1, 2], state)
    assert lakehouse.ids() == [0, 1, 1, 2]


def test_repeats_are_found_whatever_the_metadata_and_the_new_columns(load, lakehouse):
    def send(rows, declared):
        load(lakehouse, changes(rows, declared=declared, replication_key="id"), add_record_metadata=True)

    send(records([1], n=5, gone="x", _sdc_source_file="a"), schema(n={"type": "integer"}, gone=TEXT))
    rows = [records([1], n=5.0, new="y", _sdc_source_file=name)[0] for name in "ba"]
    send(rows + records([2], n=0.5), schema(n={"type": "number"}, new=TEXT))
    found = Counter((row["id"], row["n"], row["_sdc_source_file"]) for row in lakehouse.rows())
    assert found == {(1, 5, "a"): 1, (1, 5, "b"): 1, (2, 0.5, None): 1}


def test_values_do_not_run_together(load, lakehouse):
    pairs = [("a:1", "b"), ("a", "1:b"), (None, ""), ("", None), (None, None)]
    for first, second in pairs:
        load(lakehouse, changes(records([1], x=first, y=second), None, schema(x=TEXT, y=TEXT), replication_key="id"))
    assert Counter((row["x"], row["y"]) for row in lakehouse.rows()) == Counter(pairs)


@pytest.mark.parametrize("is_vacuumed", [False, True])
def test_compaction_after_a_crash(load, lakehouse, is_vacuumed):
    """The last run has a new row that equals an old one. Only the old files can show that it is new."""
    (state,) = load(lakehouse, changes(records([1])))
    load(lakehouse, changes(records([2]), state))
    lakehouse.delta().optimize.compact()
    if is_vacuumed:
        lakehouse.delta().vacuum(0, dry_run=False, enforce_retention_duration=False)
    load(lakehouse, changes(records([2, 3] if is_vacuumed else [2, 3, 1]), state))
    assert lakehouse.ids() == ([1, 2, 3] if is_vacuumed else [1, 1, 2, 3])


@pytest.mark.parametrize(
    ("fields", "settings"),
    [({"masks": {digest("id"): "rule"}}, {}), ({}, {"stream_maps": {"items": {"id": "id * 0"}}})],
)
def test_replication_key_that_a_map_changes_is_not_trusted(load, lakehouse, fields, settings):
    (state,) = load(lakehouse, changes(records([0]), replication_key="id", **fields), **settings)
    load(lakehouse, changes(records([0]), state, replication_key="id", **fields), **settings)
    assert lakehouse.ids() == [0, 0]


def test_children_of_a_reread_parent_land_once(load, lakehouse):
    state = None
    for names in ("a", "ab"):
        opening, declared, rows, closing = changes([record({"id": 1, "name": name}) for name in names], state)
        parents = receipt("running", 0, "changes", parents=[{"id": 1}])
        (state,) = load(lakehouse, [opening, declared, parents, rows, closing])
    assert lakehouse.column("name", by="name") == ["a", "b"]


def test_audit_row_counts_the_new_rows_and_says_what_cannot_be_known(lakehouse):
    lakehouse.load(extract(records([1, 1]), "changes", schema())).ok()
    lakehouse.load(extract(records([1, 1, 2]), "changes", schema(), resumes=True)).ok()
    assert lakehouse.ids() == [1, 1, 2]
    assert lakehouse.last_audit("load_method", "rows_transferred", "rows_inserted") == ("append-only", 3, 1)
    assert "neither a key nor a replication key" in lakehouse.last_audit("note")
