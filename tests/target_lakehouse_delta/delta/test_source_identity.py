"""A table takes rows only from the source that it holds."""

from tests.support.singer import extract, records, snapshot

NEW_SOURCE = {"streams": {"items": {"allow_new_source": True}}}


def test_any_one_source_id_must_be_the_tables(lakehouse):
    lakehouse.load(snapshot([1], origin="db.example", source_ids=["cluster", "address"])).ok()
    lakehouse.load(snapshot([2], origin="pooler.example", source_ids=["cluster", "pooler"])).ok()
    other = snapshot([3], origin="pooler.example", source_ids=["other cluster", "address"])
    lakehouse.load(other).failed("same name", "allow_new_source")
    assert lakehouse.ids() == [2]


def test_table_without_source_ids_is_matched_by_name_once(lakehouse):
    lakehouse.load(snapshot([1], origin="127.0.0.1/shop")).ok()
    lakehouse.load(snapshot([2], origin="db.example/shop", source_ids=["a"])).failed("127.0.0.1/shop", "db.example")
    lakehouse.load(extract([], "changes", origin="localhost/shop", source_ids=["a"])).ok()
    lakehouse.load(extract(records([2]), "changes", origin="localhost/shop", source_ids=["b"])).failed("same name")
    lakehouse.load(snapshot([3], origin="127.0.0.1/shop")).ok()  # a tap of an older release
    assert lakehouse.ids() == [3]


def test_allow_new_source_is_needed_for_one_run_only(lakehouse):
    lakehouse.load(snapshot([1], source_ids=["a", "b"])).ok()
    lakehouse.load(extract([], "changes", source_ids=["c"]), **NEW_SOURCE).ok()
    lakehouse.load(snapshot([2], source_ids=["b"])).failed("allow_new_source")
    lakehouse.load(snapshot([3], source_ids=["c"])).ok()
    assert lakehouse.ids() == [3]
