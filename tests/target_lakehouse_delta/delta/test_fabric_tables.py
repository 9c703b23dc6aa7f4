"""Tables that Fabric made: they load, or the error names the feature and a way out."""

import pytest

from tests.support.foreign_tables import create_table, spark_sql
from tests.support.singer import TEXT, record, records, schema, snapshot
from tests.support.singer import extract as whole_extract

COLUMNS = {"id": "long", "name": "string"}
KEYED = schema(keys=["id"], name=TEXT)
DELETE = {"_sdc_deleted_at": "2024-01-01T00:00:00Z"}


def test_column_mapped_table_takes_each_load_method(lakehouse):
    create_table(lakehouse, {"unit price": "double", "id": "integer"}, features=["columnMapping"])

    def rows(ids, price):
        return records(ids, **{"unit price": price})

    for ids in ([7], [1, 2]):
        lakehouse.load(whole_extract(rows(ids, 1))).ok()
    lakehouse.load(schema(keys=["id"]), rows([2, 3], 2.5), record({"id": 1, **DELETE})).ok()
    lakehouse.load(schema(), rows([4], 3)).ok()
    expected = [{"unit price": 2.5, "id": 2}, {"unit price": 2.5, "id": 3}, {"unit price": 3, "id": 4}]
    assert lakehouse.rows() == spark_sql(lakehouse.path / "Tables/items", "SELECT * FROM t ORDER BY id") == expected
    lakehouse.load(whole_extract(records([5], colour="red"))).failed("column mapping", "added colour", "another table")
    lakehouse.load(schema(), rows([5], "free")).failed("column mapping", "changed unit price")
    assert lakehouse.rows() == expected


def test_rows_that_deletion_vectors_hide_are_not_counted_and_do_not_come_back(lakehouse):
    create_table(lakehouse, COLUMNS, {"delta.enableDeletionVectors": "true"}, ["deletionVectors"])
    lakehouse.load(KEYED, records(range(10), name="a" * 3000)).ok()
    spark_sql(lakehouse.path / "Tables/items", "DELETE FROM t WHERE id < 7")
    assert list((lakehouse.path / "Tables/items").rglob("deletion_vector*"))
    lakehouse.load(KEYED, records([9], name="b")).ok()
    assert lakehouse.ids() == [7, 8, 9]
    spark_sql(lakehouse.path / "Tables/items", "DELETE FROM t WHERE id = 7")
    lakehouse.load(snapshot([1], proof="none", source_rows=None)).ok()
    assert (lakehouse.ids(), lakehouse.last_audit("rows_deleted")) == ([1], 2)


def test_generated_column_is_computed_and_a_required_one_allows_deletes(lakehouse):
    twice = {"twice": {"delta.generationExpression": "id * 2"}}
    create_table(lakehouse, COLUMNS | {"twice": "long"}, None, ["generatedColumns"], ["name"], twice)
    lakehouse.load(KEYED, records([1, 2], name="a")).ok()
    lakehouse.load(KEYED, records([2, 3], name="b"), record({"id": 1, **DELETE})).ok()
    assert lakehouse.rows() == [{"id": 2, "name": "b", "twice": 4}, {"id": 3, "name": "b", "twice": 6}]


@pytest.mark.parametrize(
    ("table", "row", "words"),
    [
        (
            {"properties": {"delta.constraints.short": "length(name) < 3"}, "features": ["checkConstraints"]},
            {"name": "confidential"},
            ["check constraint `short`", "drop the constraint"],
        ),
        ({"required": ["name"]}, {"id": 424242}, ["non-nullable column `name`"]),
        ({"properties": {"delta.appendOnly": "true"}, "features": ["appendOnly"]}, {"name": "b"}, ["delta.appendOnly"]),
    ],
    ids=["check", "not null", "append-only"],
)
def test_rule_of_the_table_is_named_and_no_row_is_quoted(lakehouse, table, row, words):
    create_table(lakehouse, COLUMNS, **table)
    lakehouse.load(KEYED, records([1], name="a")).ok()
    told = lakehouse.load(KEYED, record({"id": 1} | row), env={"LOGLEVEL": "debug"}).log + lakehouse.last_audit("error")
    assert all(word in lakehouse.last_audit("error") for word in words)
    assert not [word for word in ("confidential", "424242", "permissions") if word in told]
    assert lakehouse.column("name") == ["a"]


@pytest.mark.parametrize(
    ("features", "name"),
    [(["clustering", "domainMetadata"], "liquid clustering"), (["typeWidening"], "type widening"), (["odd"], "odd")],
)
def test_feature_that_the_library_cannot_write_is_named(lakehouse, features, name):
    create_table(lakehouse, COLUMNS, features=features)
    lakehouse.load(KEYED, records([1])).failed(f"it uses {name},", "another table")


def test_partition_value_that_is_too_long_for_a_folder(lakehouse):
    settings = {"streams": {"items": {"partition_by": ["name"]}}}
    lakehouse.load(KEYED, records([1], name="ж" * 41), **settings).ok()
    result = lakehouse.load(KEYED, records([2], name="ж" * 48), **settings).failed(
        "'name'", "too long", "another column"
    )
    assert sum("METRIC: " not in line for line in result.log.splitlines()) == 1
    assert ("ж" in result.log, "%D0" in result.log, lakehouse.ids()) == (False, False, [1])


def test_merge_by_a_key_that_the_table_lacks(lakehouse):
    lakehouse.load(KEYED, records([1])).ok()
    lakehouse.load(schema(keys=["code"]), records([1], code="a")).failed(
        "no column for the key 'code'", "key_properties"
    )


def test_merge_into_a_remote_table_that_has_lost_a_file(remote):
    lakehouse, _ = remote("s3")
    lakehouse.load(KEYED, records([1])).ok()
    files = lakehouse.store.files
    files.delete([item["path"] for item in files.list("Tables/items").collect() if item["path"].endswith(".parquet")])
    lakehouse.load(KEYED, records([1])).failed("missing or damaged", "--full-refresh")


def test_column_stays_required_when_another_one_widens(lakehouse):
    create_table(lakehouse, COLUMNS | {"size": "long"}, required=["name"])
    lakehouse.load(KEYED, records([1], name="a", size=1)).ok()
    lakehouse.load(KEYED, records([2], size="large")).failed("non-nullable column `name`")
    lakehouse.load(KEYED, records([2], name="b", size="large")).ok()
    assert [field.nullable for field in lakehouse.delta().schema().fields] == [True, False, True]
