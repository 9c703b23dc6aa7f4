from tests.support.database import catalog_of

TYPES = {"stamped": "timestamptz", "naive": "timestamp", "dated": "date"}
STREAMS = {f"public-{table}": {"replication_key": "at"} for table in (*TYPES, "old")} | {
    "public-naive": {"replication_key": "at", "lookback": 999_999},
    "public-counted": {"replication_key": "id"},
}


def test_start_date_limits_the_first_run_and_each_later_full_read(database, lakehouse):
    for table, kind in (TYPES | {"counted": "date", "whole": "date"}).items():
        database.sql(
            f"CREATE TABLE {table} (id int PRIMARY KEY, at {kind}); "
            f"INSERT INTO {table} VALUES (1, '2026-01-01'), (2, '2026-01-02'), (3, '2026-01-03'), (4, NULL)"
        )
    database.sql("CREATE TABLE old (id int PRIMARY KEY, at date); INSERT INTO old VALUES (1, '2025-01-01')")

    def landed():
        return [lakehouse.ids(f"public_{table}") for table in (*TYPES, "old", "counted", "whole")]

    first = database.load(streams=STREAMS, start_date="2026-01-02")
    assert landed() == [[2, 3, 4]] * 3 + [[]] + [[1, 2, 3, 4]] * 2
    assert first.receipt("public-stamped")["proof"] == "source_count"
    assert "'public-counted': start_date does not apply" in first.log

    # The bookmark wins over a later start_date, and the full read after a new column covers all rows that landed.
    database.sql("ALTER TABLE stamped ADD note text DEFAULT 'new'")
    for table in TYPES:
        database.sql(f"INSERT INTO {table} VALUES (5, '2026-01-05')")
    database.load(streams=STREAMS, start_date="2026-06-01")
    assert lakehouse.column("note", "public_stamped") == ["new"] * 4
    assert [lakehouse.ids(f"public_{table}") for table in (*TYPES, "old")] == [[2, 3, 4, 5]] * 3 + [[]]

    # So does the full read after an override.
    database.sql("ALTER TABLE dated ADD doc jsonb")
    catalog = catalog_of("public-naive", "public-dated")
    catalog["streams"][0]["schema"]["properties"]["id"] = {"type": "string"}
    catalog["streams"][1]["schema"]["properties"]["doc"] = {"properties": {"n": {"minimum": 0}}}
    database.sql("UPDATE dated SET at = '2025-01-01'")
    streams = {name: {"replication_key": "at"} for name in ("public-naive", "public-dated")}
    again = database.run(catalog=catalog, streams=streams, start_date="2026-06-01").ok()
    assert sorted(row["id"] for row in again.records) == ["2", "3", "4", "5"]
    assert "no row had such a field" not in again.log  # of `dated`, which has the column and no row to send
