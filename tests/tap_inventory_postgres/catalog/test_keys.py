"""A key means in the lakehouse what it means in the database, or the stream fails."""

from decimal import Decimal

import pytest

from tests.support.database import BATCH

# The key's type, a value, and another spelling that the database takes for the same key.
MATCHED = {
    "cased": ("citext", "Ann", "ann"),
    "domained": ("email", "Ann", "ANN"),
    "renamed": ("citext", "Ann", "ann"),
    "padded": ("char(5)", "a", "a  "),
    "scaled": ("numeric", "1.0", "1.00"),
    "unreal": ("float8", "NaN", "NaN"),
    "signed": ("float8", "0", "-0"),
}
UNMATCHED = {
    "collated": ("text COLLATE caseless", "Ann", "ann"),
    "spans": ("interval", "1 day", "24 hours"),
    "unpadded": ("bpchar", "a", "a  "),
    "documents": ("jsonb", "1.0", "1.00"),
    "lists": ("citext[]", "{Ann}", "{ann}"),
    "ranges": ("numrange", "[1.0,2)", "[1.00,2)"),
}


@pytest.fixture
def typed(owner):
    owner.sql(f"RESET ROLE; CREATE EXTENSION citext; SET ROLE {owner.role}; CREATE DOMAIN email AS citext")
    return owner


@pytest.mark.parametrize("method", ["INCREMENTAL", "LOG_BASED"])
def test_update_that_respells_a_key_leaves_one_row_or_is_refused(typed, lakehouse, method):
    typed.sql("CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
    cases = MATCHED | UNMATCHED
    for table, (kind, first, _) in cases.items():
        typed.sql(f"CREATE TABLE {table} (id {kind} PRIMARY KEY, n int); INSERT INTO {table} VALUES ('{first}', 1)")
    maps = {"public-renamed": {"mail": "id", "id": None, "__key_properties__": ["mail"]}}
    streams = {f"public-{table}": {"replication_method": method, "replication_key": "n"} for table in cases}
    refused = UNMATCHED if method == "INCREMENTAL" else {}
    settings = {"streams": streams, "stream_maps": maps, "fails": bool(refused)} | ({} if refused else BATCH)
    settings["catalog"] = typed.discover()
    typed.load(**settings)
    for table, (_, _, second) in cases.items():
        typed.sql(f"UPDATE {table} SET id = '{second}', n = 2")
    result = typed.load(**settings)
    for table in refused:
        result.failed(f"'public-{table}'", "would store one row twice")
    landed = {table: lakehouse.column("n", f"public_{table}", by="n") for table in cases if table not in refused}
    assert landed == {table: [2] for table in landed}
    assert (lakehouse.ids("public_cased"), lakehouse.ids("public_scaled")) == (["ann"], [Decimal(1)])


def test_numeric_key_with_fractions_never_becomes_text(database, lakehouse):
    for table, keys in {"early": "(1.5), (1e40)", "late": "(1.5), (2.25)", "whole": "(1), (1e40)"}.items():
        database.sql(f"CREATE TABLE {table} (id numeric PRIMARY KEY, n serial); INSERT INTO {table} VALUES {keys}")
    streams = {f"public-{table}": {"replication_key": "n", "lookback": 0} for table in ("early", "late", "whole")}
    database.load(streams=streams, fails=True).failed("public-early", "cannot match equal keys")
    database.sql("DELETE FROM late WHERE n = 2; INSERT INTO late VALUES ('NaN'); UPDATE whole SET n = 3")
    lakehouse.load(database.run(streams=streams).out).failed("public-late", "equal keys cannot be matched")
    assert (lakehouse.ids("public_late"), lakehouse.column("n", "public_whole")) == ([1.5, 2.25], [3, 3])


def test_citext_key_that_the_target_would_match_otherwise_is_refused(typed):
    tables = ("accented", "hashed", "lowered")
    for table in tables:
        typed.sql(f"CREATE TABLE {table} (id citext PRIMARY KEY, n int); INSERT INTO {table} VALUES ('É', 1)")
    typed.sql("INSERT INTO accented VALUES ('é', 1)")  # another key, in the C locale
    result = typed.run(
        streams={f"public-{table}": {"replication_key": "n"} for table in tables},
        stream_maps={"public-hashed": {"id": "md5(id)"}, "public-lowered": {"id": "md5(id.lower())"}},
    )
    result.failed("public-accented", "outside ASCII").failed("public-hashed", "id.lower()")
    assert result.receipt("public-lowered")["status"] == "complete"


@pytest.mark.parametrize("method", ["FULL_TABLE", "INCREMENTAL", "LOG_BASED"])
def test_declared_key_must_be_unique_and_never_null(typed, method):
    tables = {
        "doubled": "('a', 2)",
        "cased": "('A', 2)",
        "nulled": "(NULL, 2)",
        "widened": "(NULL, 2)",
        "sound": "('b', 2)",
    }
    streams = {}
    for table in tables:
        typed.sql(f"CREATE TABLE {table} (id citext, n int PRIMARY KEY); ALTER TABLE {table} REPLICA IDENTITY FULL")
        typed.sql(f"INSERT INTO {table} VALUES ('a', 1)")
        key = ["n", "id"] if table == "widened" else ["id"]
        streams[f"public-{table}"] = {"primary_keys": key, "replication_method": method, "replication_key": "n"}
    if method != "FULL_TABLE":
        typed.state = typed.run(streams=streams).ok().state
    for table, row in tables.items():
        typed.sql(f"INSERT INTO {table} VALUES {row}")
    result = typed.run(streams=streams)
    result.failed("public-doubled", "share one value").failed("public-cased", "share one value")
    result.failed("public-nulled", "has NULL in its key").failed("public-widened", "has NULL in its key")
    assert {message["stream"] for message in result.messages if message["type"] == "RECORD"} == {"public-sound"}


def test_text_key_of_a_query_keeps_its_collation(database):
    database.sql("CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
    own = {"primary_keys": ["id"], "replication_key": "n"}
    queries = {"loose": "SELECT 'a' COLLATE loose AS id, 1 AS n", "padded": "SELECT 'a'::char(3) AS id, 1 AS n"}
    result = database.run(streams={name: own | {"query": query} for name, query in queries.items()})
    assert result.failed("'loose'", "nondeterministic collation").records == [{"id": "a  ", "n": 1}]


def test_key_that_an_index_enforces_costs_no_scan(database):
    database.sql(
        "CREATE TABLE items (id int PRIMARY KEY, code text NOT NULL UNIQUE); INSERT INTO items VALUES (1, 'a')"
    )
    trap = {"where": "1 / (current_query() !~ 'GROUP[ ]BY|IS[ ]NULL')::int = 1"}
    database.run(streams={"public-items": trap | {"primary_keys": ["code"]}}).ok()
    database.sql("ALTER TABLE items DROP CONSTRAINT items_code_key")
    database.run(streams={"public-items": trap | {"primary_keys": ["code"]}}).failed("division by zero")
