"""Each load that would destroy good data, and the remedy that its message names."""

import pytest

from tests.support.singer import activate, extract, receipt, record, records, schema, snapshot


def refused(lakehouse, messages, *words, **settings):
    before = lakehouse.rows(), lakehouse.delta().version()
    result = lakehouse.load(messages, **settings).failed("Stream 'items'", *words)
    assert (lakehouse.rows(), lakehouse.delta().version()) == before
    assert result.out == b""
    assert lakehouse.last_audit("execution_status") == "Failed"
    assert words[0] in lakehouse.last_audit("error")


def allow(**settings):
    return {"streams": {"items": settings}}


@pytest.fixture
def filled(lakehouse):
    lakehouse.load(snapshot(range(10), origin="shop.example")).ok()
    return lakehouse


@pytest.mark.parametrize("mode", ["changes", "log"])
def test_incremental_load_cannot_overwrite(filled, mode):
    messages = extract(records([1], part=0), mode)
    refused(filled, messages, "Unset load_method", load_method="overwrite")
    refused(filled, messages, "{run_id}", **allow(file="Files/items.csv"))


def test_capped_run_cannot_replace_a_complete_load(filled):
    refused(filled, snapshot([1], status="partial", origin="shop.example"), "capped run", "another table")


def test_capped_run_may_replace_a_capped_run(lakehouse):
    for ids in ([1, 2], [3]):
        lakehouse.load(snapshot(ids, status="partial")).ok()
    assert (lakehouse.ids(), lakehouse.last_audit("verified")) == ([3], False)
    lakehouse.load(snapshot([4, 5])).ok()
    refused(lakehouse, snapshot([1], status="partial"), "capped run")


def test_empty_snapshot_needs_the_sources_count(filled):
    messages = snapshot([], source_rows=None, origin="shop.example")
    refused(filled, messages, "no count", "allow_shrink")
    filled.load(messages, **allow(allow_shrink=True)).ok()
    assert filled.rows() == []


@pytest.mark.parametrize("other", [{"origin": "other.example"}, {"origin": "shop.example", "source": "v2/items"}])
def test_table_keeps_to_its_source(filled, other):
    refused(filled, snapshot([1], **other), "allow_new_source", "holds 'items' at shop.example")
    filled.load(snapshot([1], **other), **allow(allow_new_source=True)).ok()
    filled.load(snapshot([2], **other)).ok()
    assert filled.ids() == [2]


def test_stream_that_a_mapper_renamed(filled):
    old = {"stream": "old", "source": "items", "origin": "shop.example"}
    other = [receipt("running", stream="other"), schema("other"), receipt("complete", 0, stream="other")]
    messages = [receipt("running", **old), other, schema(), records([1]), receipt("complete", 1, **old)]
    filled.load(messages).failed("Stream 'items'", "no receipt", "receipt_from")
    assert (filled.ids(), filled.has("old")) == (list(range(10)), False)
    filled.load(messages, **allow(receipt_from="old")).ok()
    assert (filled.ids(), filled.audit()[-2]["verified"]) == ([1], True)


def test_stream_that_a_mapper_filtered(filled):
    messages = [receipt("running", origin="shop.example"), schema(), records([1]), receipt("complete", 10)]
    refused(filled, messages, "allow_filtered")
    filled.load(messages, **allow(allow_filtered=True)).ok()
    assert (filled.ids(), filled.last_audit("verified")) == ([1], False)


@pytest.mark.parametrize("opening", [[activate(2)], []])
def test_foreign_version_that_is_never_closed(filled, opening):
    messages = [schema(keys=["id"]), opening, records(range(5, 12), version=2)]
    refused(filled, messages, "never closed", "with-receipts", "load_method: upsert")
    filled.load(messages, load_method="upsert").ok()
    assert filled.ids() == list(range(12))


def test_overwrite_that_nothing_closes_never_shrinks_the_table(filled):
    settings = {"load_method": "overwrite", "env": {"MELTANO_EXTRACTOR_NAME": "tap-x"}, **allow(allow_shrink=True)}
    one_key_twice = [schema(keys=["id"]), records([*range(9), 0])]
    refused(filled, one_key_twice, "9 rows would replace 10", "`lakehouse add-receipts tap-x`", **settings)
    incremental = schema() | {"bookmark_properties": ["id"]}
    refused(filled, [incremental, records(range(9, 30))], "an earlier 'id'", "with-receipts", **settings)
    filled.load(incremental, records([*range(9), 20]), **settings).ok()
    assert "nothing says that the tap sent all rows" in filled.last_audit("note")
    filled.load(schema(), records([7], version=1), activate(1), load_method="overwrite").ok()
    assert filled.ids() == [7]


def test_upsert_needs_a_key(lakehouse):
    changes = extract(records([1]), "changes", schema())
    lakehouse.load(changes, load_method="upsert").failed("needs a key", "key_properties")


def test_upsert_needs_a_key_also_under_a_schema_with_no_columns(lakehouse):
    empty = schema() | {"schema": {"properties": {}}}
    lakehouse.load(extract(records([1, 1]), "changes", empty), load_method="upsert").failed("needs a key")
    assert not lakehouse.has()


def test_snapshot_of_only_invalid_records_cannot_empty_the_table(filled):
    messages = extract([record({"id": "x"})], origin="shop.example")
    refused(filled, messages, "every record was invalid", on_invalid="quarantine")


def events(ids, **fields):
    return extract(records(ids, part=0), "log", **fields)


def test_log_rows_before_the_first_stored_position(lakehouse):
    lakehouse.load(events([5, 6])).ok()
    refused(lakehouse, events([4, 5, 6, 7]), "before the table's first stored position", "new table")


@pytest.mark.parametrize("how", ["restored", "replaced"])
def test_log_into_a_table_that_was_restored_or_replaced(lakehouse, how):
    lakehouse.load(events([1, 2]), events([3, 4], id="two")).ok()
    if how == "restored":
        lakehouse.delta().restore(0)
    else:
        lakehouse.load(extract(records([1], part=0))).ok()
    refused(lakehouse, events([3, 4, 5]), "restored or replaced", "new table")
