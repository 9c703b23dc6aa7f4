import csv
import io
import json
from decimal import Decimal

import pyarrow as pa
import pytest

from tests.lakehouse_cli.fixtures import write_table

NOTES = ["=cmd()", "", None, 'a,"b"\nc', "[bold]\x1b[2Jé"]


@pytest.fixture(autouse=True)
def tables(project):
    cost = pa.array([Decimal("12345678901234567.89")] * 5, pa.decimal128(20, 2))
    stock = {"Id": range(5), "note": NOTES, "cost": cost, "ratio": [float("nan"), float("-inf"), 0.1, None, 1.0]}
    write_table(project.lakehouse, "inventory_Stock", stock)
    write_table(project.lakehouse, "sales/orders", {"Id": range(500)})


def test_json_has_every_row_with_exact_values(project):
    result = project.call("query", "SELECT * FROM inventory_stock ORDER BY Id", "--json").ok()
    rows = json.loads(result.out, parse_float=Decimal)
    assert [row["note"] for row in rows] == NOTES
    assert rows[0]["cost"] == Decimal("12345678901234567.89")
    assert [row["ratio"] for row in rows[:4]] == ["NaN", "-Infinity", Decimal("0.1"), None]
    assert (
        len(
            project.call(
                "query", "-", "--json", stdin="\ufeff-- All\r\n/* of\nthem */ (SELECT *\r\nFROM sales.orders);\r\n"
            )
            .ok()
            .json
        )
        == 500
    )
    assert project.call("query", "SELECT * FROM sales.orders WHERE false", "--json").json == []


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*) AS n FROM money WHERE total = 32.38 AND weight = 32.38 AND -total IN (.5, -32.38)",
        "SELECT count(*) AS n FROM money WHERE total BETWEEN 32.38 AND 32.38 AND 7 / 3.0 > 2.33333 AND t1 <> '32.38'",
        "SELECT count(*) AS n, total * 1.5 AS x FROM money /* it's */ WHERE total >= 32.38 GROUP BY total * 1.5",
    ],
)
def test_a_number_equals_the_same_decimal_and_the_same_double(project, query):
    total = pa.array([Decimal("32.38"), Decimal("32.37")], pa.decimal128(10, 2))
    write_table(project.lakehouse, "money", {"total": total, "weight": [32.38, 1e300], "t1": ["a", "b"]})
    assert [row["n"] for row in project.call("query", query, "--json").ok().json] == [1]


def test_a_join_loses_no_column_to_a_repeated_name(project):
    join = 'FROM "inventory_Stock" s JOIN sales.orders o ON o.Id = s.Id + 1 WHERE s.Id = 1'
    query = f"SELECT s.Id, o.Id, now(), current_time {join}"
    assert list(project.call("query", query, "--json").ok().json[0].values())[:2] == [1, 2]


def test_csv_keeps_text_from_running_as_a_formula(project):
    query = "SELECT Id, note FROM inventory_Stock ORDER BY Id"
    project.call("query", query, "--csv", "out.csv").ok()
    with (project.folder / "out.csv").open(newline="", encoding="utf-8") as file:
        assert [row["note"] for row in csv.DictReader(file)] == ["'=cmd()", "", "", *NOTES[3:]]
    raw = project.call("query", query, "--csv", "-", "--no-escape-formulas").text
    assert next(csv.DictReader(io.StringIO(raw)))["note"] == "=cmd()"


def test_a_query_that_fails_half_way_leaves_the_old_file(project):
    (project.folder / "out.csv").write_text("yesterday")
    project.call("query", "SELECT 1 / (Id - 499) FROM sales.orders", "--csv", "out.csv").refused("zero")
    assert (project.folder / "out.csv").read_text() == "yesterday"


def test_the_screen_shows_text_as_text_and_says_when_it_cuts(project):
    text = project.call("query", "SELECT note FROM inventory_Stock").ok().text
    assert "[bold]\\x1b[2Jé" in text and "NULL" in text
    assert "note" in project.call("query", "SELECT note FROM inventory_Stock WHERE note = ''").text
    cut = project.call("query", "SELECT * FROM sales.orders")
    assert len(cut.text.splitlines()) == 101 and "first 100 rows" in cut.log


def test_a_long_chain_is_answered_or_refused_and_never_ends_the_process(project):
    steps = "".join(f", t{at + 1} AS (SELECT Id + 1 AS Id FROM t{at} GROUP BY 1)" for at in range(150))
    chain = f"WITH t0 AS (SELECT Id FROM inventory_Stock) {steps} SELECT max(Id) AS n FROM t150"
    assert project.run("query", chain, "--json").ok().json == [{"n": 154}]
    project.call("query", "SELECT " + "+".join("1" * 20_000)).refused("1,000 operators")
    assert project.call("query", f"SELECT '{'+' * 2000}' AS a /* {'+' * 2000} */", "--json").json == [{"a": "+" * 2000}]


def test_mistakes_get_one_line_and_nothing_changes_a_table(project):
    project.call("query", "SELECT * FROM stok").refused("stok", "inventory_Stock, sales.orders")
    project.call("query", "SELECT id FROM inventory_Stock").refused("id", "case sensitive")
    project.call("query", "SELEC 1").refused("SELEC")
    project.call("query", "SELECT " + "(" * 5000 + "1" + ")" * 5000).refused()
    project.call("query", "-", stdin="SELECT 1".encode("utf-16")).refused("UTF-8")
    for start in ("", "explain analyze ", "/* /* */ SELECT */ ", "-- SELECT\n"):
        project.call("query", "-", stdin=f"{start}COPY sales.orders TO 'a.csv'").refused("Give a SELECT")
    assert not (project.folder / "a.csv").exists()
    for statement in ("DELETE FROM sales.orders", "DROP TABLE sales.orders", "INSERT INTO sales.orders VALUES (1)"):
        project.call("query", statement).refused()
    assert project.lakehouse.delta("sales/orders").version() == 0


def test_the_audit_logs_of_all_schemas_are_one_table_where_the_bare_name_is_free(project):
    write_table(project.lakehouse, "shop/pipeline_audit_log", {"stream": ["a"], "error_kind": ["incomplete"]})
    write_table(project.lakehouse, "stock/pipeline_audit_log", {"stream": ["b"]})
    found = project.call("query", "SELECT stream, error_kind FROM pipeline_audit_log ORDER BY 1", "--json").ok().json
    assert found == [{"stream": "a", "error_kind": "incomplete"}, {"stream": "b", "error_kind": None}]
    assert project.call("query", "SELECT * FROM stock.pipeline_audit_log", "--json").ok().json == [{"stream": "b"}]
