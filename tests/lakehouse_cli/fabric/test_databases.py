import pytest
import sqlglot
from hypothesis import given
from hypothesis import strategies as st

from tests.lakehouse_cli.fabric import pipelines as p
from tests.lakehouse_cli.fabric.imports import SECRET, configs, convert, refusal

UPDATED = {"name": "updated", "type": "DateTime"}


def one_copy(source, sink=None, *others, **properties):
    return convert(p.pipeline(*others, p.copy("C", source, sink or p.table_sink("t"), **properties)))


def stream_of(result):
    [config] = configs(result)
    [stream] = config["streams"].values()
    return stream


def says(result, words):
    return any(words in note for note in result["notes"])


@pytest.mark.parametrize(
    ("kind", "schema", "table", "wanted"),
    [
        ("AzureSql", "Sales", "Order Details", "Sales-Order Details"),
        ("SqlMI", None, "[Sales].[Orders]", "Sales-Orders"),
        ("SqlServer", None, "Orders", "SELECT * FROM [Orders]"),
        ("SqlServer", "dbo", "a]; DROP TABLE b --", "SELECT * FROM [dbo].[a]]; DROP TABLE b --]"),
        ("MySql", None, "`orders`", "shop-orders"),
        ("MySql", None, "`a.b``*`", "SELECT * FROM `shop`.`a.b``*`"),
        ("Oracle", "HR", "JOBS", 'SELECT * FROM "HR"."JOBS"'),
    ],
)
def test_a_table_is_its_own_stream_or_is_quoted_in_a_query(kind, schema, table, wanted):
    result = one_copy(p.sql_source(kind, schema, table))
    [(name, stream)] = configs(result)[0]["streams"].items()
    assert stream.get("query", name) == wanted
    assert result["config"]["plugins"]["extractors"][0]["select"] == [f"{name}.*"]


def test_copies_of_one_connection_and_database_share_its_variable():
    sources = [p.sql_source(table="a"), p.sql_source(table="b"), p.sql_source(table="c", database="crm")]
    result = convert(p.pipeline(*(p.copy(f"c{at}", one, p.table_sink(f"t{at}")) for at, one in enumerate(sources))))
    shop, crm = "CONNECTION_1A2B3C4D_SHOP", "CONNECTION_1A2B3C4D_CRM"
    assert [config["sqlalchemy_url"] for config in configs(result)] == [f"${{{name}}}" for name in (shop, shop, crm)]
    assert "not in the export, as in mssql://USER:PASSWORD@HOST/crm" in result["variables"][crm]


def test_a_factorys_sql_server_comes_over_without_its_secret():
    def imported(service):
        table = p.dataset("AzureSqlTable", schema="dbo", table="t")
        result = convert(p.factory({"type": "AzureSqlSource"}, table, service))
        return configs(result)[0], list(result["variables"])

    text = f"Encrypt=True;Data Source=tcp:db.example.com,1444;Initial Catalog=shop;User ID=ann;Password={SECRET}"
    config, variables = imported({"connectionString": text})
    wanted = {"host": "db.example.com", "port": 1444, "database": "shop", "user": "ann", "ssl_mode": "verify-full"}
    assert config.items() >= wanted.items() and variables == ["TAP_ITEMS_PASSWORD"]
    config, variables = imported({"connectionString": {"type": "SecureString", "value": text}})
    assert "host" not in config and variables == ["CONNECTION_SERVICE"]
    app = "1a2b3c4d-0000-4000-8000-000000000001"
    service = {"server": "db", "database": "shop", "authenticationType": "ServicePrincipal", "tenant": app}
    config, variables = imported(service | {"servicePrincipalId": app, "servicePrincipalCredential": SECRET})
    assert config["auth"]["client_id"] == app and variables == ["TAP_ITEMS_AUTH_CLIENT_SECRET"]


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        (";SELECT a FROM t WITH (NOLOCK) ORDER BY a; -- all", "SELECT [a] AS [b] FROM (\nSELECT a FROM t\n) source"),
        ("SELECT TOP 5 a FROM t ORDER BY a", "SELECT [a] AS [b] FROM (\nSELECT TOP 5 a FROM t ORDER BY a\n) source"),
        (
            "WITH c AS (SELECT ';' a) SELECT a FROM c WHERE ?DfDynamicRangePartitionCondition",
            "WITH c AS (SELECT ';' a) SELECT [a] AS [b] FROM (\nSELECT a FROM c WHERE 1 = 1\n) source",
        ),
    ],
)
def test_a_query_keeps_its_text_inside_the_mapping(query, wanted):
    columns = [{"source": {"name": "a", "type": "Int32"}, "sink": {"name": "b", "physicalType": "string"}}]
    result = one_copy(p.sql_source(query=query), translator={"mappings": columns})
    assert stream_of(result)["query"] == wanted and says(result, "keep the source's type, not the mapping's: b")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (p.sql_source(query="DECLARE @a int; SELECT 1"), "not one SELECT"),
        (p.sql_source(query="SELECT a FROM t WITH (READPAST)"), "READPAST"),
        (p.sql_source(query="EXEC nightly"), "not one SELECT"),
        (p.sql_source(query="SELECT 1 INTO t"), "not one SELECT"),
        (p.sql_source(query="SELECT * FROM t WHERE day = '@{utcnow()}'"), "utcnow()"),
        (p.sql_source(query="SELECT * FROM t WHERE a = @{pipeline().parameters.a}"), "only a pipeline run"),
        (p.sql_source(table="t", sqlReaderStoredProcedureName="p"), "stored procedure"),
        (p.sql_source(table="t", rowFilter="a > 1"), "may choose rows"),
        (
            p.sql_source("Oracle", "A", "B", partitionOption="Physical", partitionSettings={"partitionNames": ["p"]}),
            "some",
        ),
        (p.sql_source(), "neither a table nor a query"),
    ],
)
def test_a_copy_whose_rows_are_not_known_is_refused(source, words):
    assert words in refusal(one_copy(source))


NAMES = st.lists(
    st.sampled_from([*"ab .,';[]\"`\\#*()", "--", "/*", " OR 1=1", " WHERE "]), min_size=1, max_size=5
).map("".join)
TEMPLATES = [
    "@concat('SELECT * FROM ', item().name)",
    "@{concat('SELECT * FROM s.', toLower(item().name), ' WHERE a = 1')}",
    "SELECT * FROM <@{item().name}> WHERE a = 1",
    "SELECT * FROM t WHERE a = '@{item().name}' AND b = '@{item().name}'",
    "SELECT * FROM t WHERE @{item().name} > 1",
    "@replace('SELECT * FROM %', '%', item().name)",
]


@given(st.sampled_from([("SqlServer", "tsql", "[]"), ("MySql", "mysql", "``")]), st.sampled_from(TEMPLATES), NAMES)
def test_a_name_in_an_expression_never_changes_the_querys_structure(dialect, template, name):
    kind, grammar, (left, right) = dialect

    def structure(value):
        source = p.sql_source(kind, query=template.replace("<", left).replace("}>", "}" + right))
        result = convert(p.pipeline(p.for_each([{"name": value}], p.copy("C", source, p.table_sink("t")))))
        tokens = sqlglot.tokenize(stream_of(result)["query"], read=grammar) if configs(result) else ()
        kinds = [token.token_type.name for token in tokens]
        return [kind for kind in kinds if kind not in ("VAR", "IDENTIFIER", "DOT", "STAR")]

    assert structure(name) in ([], structure("plain"))
    assert structure("plain") or "replace" in template


def test_a_for_each_over_listed_tables_is_one_extractor_for_each_schema_that_it_writes():
    items = [{"schema": "Sales", "table": name, "on": name != "Off"} for name in ("A", "B", "Off")]
    items.append({"schema": "HR", "table": "C", "on": True})
    source = p.sql_source(schema=p.expression("@item().schema"), table=p.expression("@item()['TABLE']"))

    def imported(sink, loop="@variables('all')"):
        when = p.activity(
            "If", "IfCondition", expression=p.expression("@item().on"), ifTrueActivities=[p.copy("C", source, sink)]
        )
        document = p.pipeline(p.for_each(loop, when))
        document["properties"]["variables"] = {"all": {"type": "Array", "defaultValue": items}}
        return convert(document)

    result = imported(p.table_sink("@{toLower(item().schema)}_@{item().table}"))
    queries = [stream["query"] for stream in configs(result)[0]["streams"].values()]  # which take a name in any case
    assert queries == [f"SELECT * FROM {name}" for name in ("[Sales].[A]", "[Sales].[B]", "[HR].[C]")]
    [loader] = configs(result, "loaders")
    assert [stream["table"] for stream in loader["streams"].values()] == ["sales_A", "sales_B", "hr_C"]
    result = imported(p.table_sink("@item().table", schema="@item().schema"), items)
    assert [config["default_target_schema"] for config in configs(result, "loaders")] == ["Sales", "HR"]
    assert len(result["variables"]) == 1


def listed(query, table="@{item().s}_@{item().t}", kind="AzureSql", source=None, **lookup):
    source = source or p.sql_source(kind, query="@concat('SELECT * FROM ', item().s, '.', item().t)")
    loop = p.for_each("@activity('List').output.value", p.copy("C", source, p.table_sink(table)), after="List")
    return convert(p.pipeline(p.lookup("List", query, kind, **lookup), loop))


@pytest.mark.parametrize(
    ("query", "schemas", "select"),
    [
        (
            "SELECT s.name s, t.name AS t FROM sys.tables t JOIN sys.schemas s ON t.schema_id = s.schema_id "
            "WHERE s.name = N'Sales'",
            ["Sales"],
            ["Sales-*.*"],
        ),
        ("SELECT name t, 'dbo' s FROM sys.objects WHERE type = 'U'", ["dbo"], ["dbo-*.*"]),
        (
            "SELECT QUOTENAME(SCHEMA_NAME(schema_id)) s, name t FROM sys.tables WHERE name NOT IN ('a1') ORDER BY 1",
            None,
            ["*-*.*", "!*-[Aa]1.*"],
        ),
        (
            "select TABLE_SCHEMA s, TABLE_NAME t from INFORMATION_SCHEMA.TABLES where TABLE_TYPE = 'BASE TABLE' "
            "and (TABLE_SCHEMA in ('a', 'b')) and TABLE_NAME like 'd_%'",
            ["a", "b"],
            ["a-[Dd]?*.*", "b-[Dd]?*.*"],
        ),
    ],
)
def test_a_lookup_of_the_databases_tables_becomes_patterns(query, schemas, select):
    result = listed(query, "raw_@{item().t}")
    [extractor] = result["config"]["plugins"]["extractors"]
    assert (extractor["config"].get("filter_schemas"), extractor["select"]) == (schemas, select)
    assert says(result, "Views are loaded too") and not says(result, "Lookup activity")


def test_a_control_tables_rows_come_from_the_saved_output_of_its_lookup():
    source = p.sql_source(query="@concat('SELECT ', item().columns, ' FROM dbo.', item().name)")
    sink = p.table_sink("@item().name", "Upsert", keyColumns=p.expression("@array(item().key)"))
    loop = p.for_each("@activity('List').output.value", p.copy("C", source, sink), after="List")
    document, other = (p.pipeline(p.lookup("List", f"SELECT * FROM {table}"), loop) for table in ("control", "other"))
    assert "as List.json" in refusal(convert(document))
    output = {
        "name": "List",
        "count": 2,
        "value": [{"name": name, "columns": "id, [a b]", "key": "id"} for name in "xy"],
    }
    [config] = configs(convert(document, output))
    assert [one["query"] for one in config["streams"].values()] == [
        f"SELECT id, [a b] FROM dbo.{name}" for name in "xy"
    ]
    result = convert(document, other, output)
    assert not configs(result) and says(result, "another pipeline's Lookup")


CATALOG = "SELECT table_schema s, table_name t FROM information_schema.tables"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"query": "SELECT s, t FROM control.tables"}, "the output of the Lookup activity 'List'"),
        ({"query": f"{CATALOG} WHERE table_name = 'a' OR table_schema = 'b'"}, "the output"),
        ({"query": CATALOG.replace("SELECT", "SELECT TOP 3")}, "the output"),
        ({"query": "SELECT name t, 'dbo' s FROM sys.objects"}, "the output"),
        ({"query": CATALOG, "kind": "MySql"}, "the output"),
        ({"query": CATALOG, "database": "other"}, "another connection"),
        ({"query": CATALOG, "table": "everything"}, "one table"),
        ({"query": CATALOG, "table": "@replace(item().t, 'Dim', '')"}, "Save a run's output of the Lookup"),
        ({"query": CATALOG, "source": p.sql_source(query="SELECT * FROM @{item().t} WHERE a = 1")}, "whole"),
    ],
)
def test_a_list_of_tables_that_patterns_cannot_give_is_refused(arguments, words):
    assert words in refusal(listed(**arguments))


def test_a_copy_job_is_one_extractor_with_its_watermarks_and_write_behaviours():
    tables = [
        p.job_table("dbo", "merged", "Upsert", UPDATED, ["key"], columns=[("id", "key")]),
        p.job_table("dbo", "appended", "Append", UPDATED),
        p.job_table("dbo", "captured", "Upsert", keys=["id"]),
        p.job_table("dbo", "changes", "Append"),
        p.job_table("dbo", "replaced", "Overwrite", UPDATED),
    ]
    result = convert(p.copy_job("AzureSql", *tables, mode="CDC"))
    query = "SELECT [id] AS [key], [updated] FROM [dbo].[merged]"
    assert [config["streams"] for config in configs(result)] == [
        {
            "merged": {"query": query, "primary_keys": ["key"], "replication_key": "updated"},
            "dbo-appended": {"primary_keys": [], "replication_key": "updated"},
            "dbo-captured": {"primary_keys": ["id"], "replication_method": "FULL_TABLE"},
        }
    ]
    assert says(result, "dbo.changes: Not imported") and says(result, "dbo.replaced: Not imported")
    assert says(result, "gets the column updated too") and says(result, "Each run reads all rows")
    result = convert(p.copy_job("SqlServer", p.job_table("dbo", "t", "Append"), fullLoadBehavior="Truncate"))
    assert configs(result, "loaders") == [
        {"streams": {"dbo-t": {"table": "t", "load_method": "overwrite"}}, "unnest": False}
    ]


def test_a_watermark_between_two_lookups_becomes_a_replication_key_but_a_date_does_not():
    query = (
        "select * from dbo.t where [at] > '@{activity('Old').output.firstRow.value}'\n"
        "and [at] <= '@{activity('New').output.firstRow.value}'"
    )

    def imported(old):
        lookups = p.lookup("Old", old), p.lookup("New", "SELECT MAX(at) value FROM dbo.t")
        return one_copy(p.sql_source(query=query), p.table_sink("t", "Append"), *lookups)

    result = imported("SELECT value FROM watermarks")
    assert stream_of(result) == {"query": "select * from dbo.t", "primary_keys": [], "replication_key": "at"}
    assert "a Lookup finds in a run" in refusal(imported("SELECT GETDATE() - 1 value"))


@pytest.mark.parametrize(
    ("kind", "columns", "mapped", "query", "key"),
    [
        ("AzureSql", "id, [at]", {}, "SELECT id, [at] FROM t", "At"),
        ("AzureSql", "id", {}, "SELECT id, At FROM t", "At"),
        ("AzureSql", "*", {"AT": "b"}, "SELECT [AT] AS [b] FROM (\nSELECT * FROM t\n) source", "b"),
        ("PostgreSql", "id", {"id": "id"}, 'SELECT "id", "at" FROM (\nSELECT id, At FROM t\n) source', "at"),
    ],
)
def test_a_watermark_is_selected_once_however_it_is_spelled(kind, columns, mapped, query, key):
    source = p.sql_source(kind, query=f"SELECT {columns} FROM t WHERE At > '@{{activity('W').output.firstRow.v}}'")
    mappings = {"mappings": [p.mapping(*pair) for pair in mapped.items()]}
    result = one_copy(source, p.table_sink("t", "Append"), p.lookup("W", "SELECT MAX(at) v"), translator=mappings)
    assert stream_of(result) == {"query": query, "primary_keys": [], "replication_key": key}
    assert says(result, "gets the column") == (columns == "id")
