"""`status` and `runs`, and where the command finds its lakehouse."""

import json
import shutil
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_cli.project.settings import UtilitySettings
from lakehouse_kit import parse_duration
from tests.lakehouse_cli.fixtures import ago, audit_row, write_audit, write_events, write_table
from tests.support.programs import finish
from tests.support.singer import receipt, records, schema, snapshot

ONE_ROW = {"id": [1]}


def test_status_follows_a_table_through_success_failure_and_recovery(project):
    project.utility["config"] = {"owners": {"tap-shop": "Buying", "other.*": "Nobody"}}
    project.save()
    env = {"MELTANO_EXTRACTOR_NAME": "tap-shop"}
    project.lakehouse.load(snapshot([1, 2, 3]), env=env).ok()
    table = project.call("status", "--json", "--max-age", "1h").ok().json["tables"][0]
    assert [table[name] for name in ("table", "state", "rows", "owner", "verified")] == [
        "items",
        "ok",
        3,
        "Buying",
        True,
    ]
    assert 0 <= table["age_seconds"] < 3600

    project.lakehouse.load(receipt("running"), receipt("failed", 0, error="[red]The API\x1b[2J broke"), env=env)
    assert project.call("status").code == 0
    failed = project.call("status", "--max-age", "1h")
    assert failed.code == 1 and "[red]The API" in failed.text and "\x1b" not in failed.text
    assert project.status()["items"]["loaded_at"] == table["loaded_at"]

    project.lakehouse.load(snapshot([1]), env=env).ok()
    assert "has recovered" in project.call("status", "--max-age", "1h").ok().text


def test_a_monitor_sees_stale_missing_and_unreadable_tables_but_not_other_peoples(project):
    lakehouse = project.lakehouse
    for name in ("fresh", "old", "gone", "broken", "foreign"):
        write_table(lakehouse, name, ONE_ROW)
    write_audit(lakehouse, *(audit_row(name, ago(hours=1)) for name in ("fresh", "gone", "broken")))
    write_audit(lakehouse, audit_row("old", ago(hours=27)))
    shutil.rmtree(lakehouse.path / "Tables/gone")
    (lakehouse.path / "Tables/broken/_delta_log/00000000000000000000.json").write_text("{not json")

    states = {name: table["state"] for name, table in project.status("--max-age", "26h").items()}
    assert states == {"fresh": "ok", "old": "stale", "gone": "missing", "broken": "unreadable", "foreign": "unaudited"}
    codes = {name: project.call("status", name, "--max-age", "26h").code for name in ("f*", "old", "gone", "broken")}
    assert codes == {"f*": 0, "old": 1, "gone": 1, "broken": 1}
    project.call("status", "frseh", "--max-age", "26h").refused("frseh")

    project.utility["config"] = {"retired": ["old", "gone", "broken"]}
    project.save()
    project.call("status", "--max-age", "26h").ok()


def test_a_monitor_is_not_told_that_all_is_well_where_nothing_was_loaded(project, tmp_path):
    project.call("status", "--uri", tmp_path / "typo").refused("no lakehouse", "typo")
    assert not (tmp_path / "typo").exists()
    project.call("status", "--uri", "").refused("empty")
    project.lakehouse.path.mkdir()
    assert project.call("status", "--max-age", "1d").code == 1


def test_a_failure_with_no_table_counts_against_the_extractors_tables_until_it_runs_again(project):
    lakehouse = project.lakehouse
    for name in ("a", "b", "c"):
        write_table(lakehouse, name, ONE_ROW)
    write_audit(
        lakehouse,
        *(audit_row(name, ago(hours=3), extractor="tap-ab") for name in "ab"),
        audit_row("c", ago(hours=3)),
        audit_row(None, ago(hours=2), "Failed", extractor="tap-ab", error="no route"),
        audit_row(None, ago(hours=2), "Failed", extractor="tap-new", error="bad setting"),
        audit_row("piped", ago(hours=2), "Failed", extractor=None, error="cut off"),
        audit_row("c", ago(hours=1), extractor=None),
    )
    states = {name: table["state"] for name, table in project.status().items()}
    assert states == {"a": "failed", "b": "failed", "c": "ok", "(tap-new)": "failed", "piped": "failed"}
    write_audit(lakehouse, audit_row("a", ago(hours=1), extractor="tap-ab"))
    assert {project.status()[name]["state"] for name in "ab"} == {"ok"}


def test_a_stream_that_never_had_a_table_stays_failed_until_it_runs_again(project):
    for name in ("a", "old_name"):
        write_table(project.lakehouse, name, ONE_ROW)
    project.utility["config"] = {"retired": ["old_name"]}
    project.save()
    shop = {"extractor": "tap-shop"}
    write_audit(
        project.lakehouse,
        audit_row("old_name", ago(hours=3), stream="renamed", **shop),
        *(audit_row(name, ago(hours=2), "Failed", error="404", **shop) for name in ("b", "renamed")),
        audit_row("a", ago(hours=1), **shop),
    )
    states = {name: table["state"] for name, table in project.status().items()}
    assert states == {"a": "ok", "b": "failed", "renamed": "failed"}
    monitor = project.call("status", "--max-age", "1d")
    assert monitor.code == 1 and "b was never loaded" in monitor.text
    write_audit(project.lakehouse, *(audit_row("a", ago(minutes=9), stream=name, **shop) for name in ("b", "renamed")))
    project.call("status", "--max-age", "1d").ok()


def test_a_stream_that_has_needed_no_table_shows_only_a_failure_of_its_own(project):
    write_table(project.lakehouse, "sales", ONE_ROW)
    names, run = ("sales", "sales_undecodable"), {"pipeline_run_id": "down"}
    write_audit(
        project.lakehouse,
        audit_row("sales", ago(hours=3)),
        audit_row("sales_undecodable", ago(hours=3), table_version=None),
        *(audit_row(name, ago(hours=2), "Failed", error="no route", **run) for name in names),
    )
    assert list(project.status()) == ["sales"]
    write_audit(project.lakehouse, audit_row("sales_undecodable", ago(hours=1), "Failed", error="refused"))
    assert list(project.status()) == list(names)


def test_a_dated_file_is_one_destination(project):
    days = [(f"Files/day{day}.csv", ago(days=day)) for day in (0, 1, 2)]
    write_audit(project.lakehouse, *(audit_row("x", at, target_table=path, table_version=None) for path, at in days))
    assert list(project.status()) == ["Files/day0.csv"]
    project.call("status", "--max-age", "1h").ok()


def test_a_follower_is_one_run_and_fresh_while_it_reports_and_its_lateness_shows(project):
    write_events(project.lakehouse, "sales", [9999], at=ago(days=3))
    write_events(project.lakehouse, "sales", [*range(101), None])
    started = ago(days=2)
    beats = [audit_row("sales", started, "Running", rows, finished_at=ago(minutes=400 // rows)) for rows in (10, 102)]
    write_audit(project.lakehouse, *beats)
    sales = project.status("--max-age", "10m")["sales"]
    assert sales["state"] == "ok"
    figures = [sales["lateness"][name] for name in ("rows", "median_seconds", "p95_seconds", "max_seconds")]
    assert figures == [102, 50, pytest.approx(95), 100]
    assert "50 s median" in project.call("status").text
    assert [run["rows_transferred"] for run in project.call("runs", "--json").json] == [102]
    assert project.call("status", "--max-age", "1m").code == 1


def test_a_killed_target_shows_as_failed_before_any_later_run_has_audited_it(project):
    lakehouse = project.lakehouse
    lakehouse.load(snapshot([1])).ok()
    target = lakehouse.start(receipt("running", id="two"), schema(), records([1, 2]))
    project.wait_for_load()
    assert project.status()["items"].items() >= {"state": "ok", "is_loading": True}.items()
    target.kill()
    finish(target)
    items = project.status()["items"]
    assert (items["state"], items["rows"]) == ("failed", 1) and "killed" in items["last_error"]
    assert len(lakehouse.audit()) == 1


def test_runs_lists_filters_and_details(project):
    write_audit(
        project.lakehouse,
        audit_row("a", ago(hours=3), rows=1234, pipeline_run_id="abc-1", schema_changes="added note (string)"),
        audit_row("b", ago(hours=2), "Failed", pipeline_run_id="abc-2", error="it broke"),
        audit_row("a", ago(hours=1), pipeline_run_id="xyz"),
    )

    def ids(*args):
        return [run["pipeline_run_id"] for run in project.call("runs", "--json", *args).ok().json]

    assert ids() == ["xyz", "abc-2", "abc-1"]
    assert (ids("--failed"), ids("--table", "a", "--limit", "1"), ids("xy")) == (["abc-2"], ["xyz"], ["xyz"])
    assert "it broke" in project.call("runs").text
    detail = project.call("runs", "abc-1").text
    assert "1,234" in detail and "added note (string)" in detail
    project.call("runs", "abc").refused("2 runs")
    project.call("runs", "nope").refused("No run")


def test_the_lakehouse_is_the_one_that_meltano_would_load(project, tmp_path):
    for name in ("base", "prod", "dotenv", "given"):
        write_table(type(project.lakehouse)(tmp_path / name), name, ONE_ROW)
    project.loader["config"]["uri"] = "base/lakehouse"
    prod = {
        "plugins": {
            "loaders": [{"name": "target-lakehouse", "config": {"uri": "$MELTANO_PROJECT_ROOT/prod/lakehouse"}}]
        }
    }
    project.more = {"environments": [{"name": "dev"}, {"name": "prod", "config": prod}]}
    project.save()
    assert list(project.status()) == ["base"]
    assert list(project.status("--environment", "prod")) == ["prod"]
    (tmp_path / ".env").write_text("TARGET_LAKEHOUSE_URI=dotenv/lakehouse\n")
    assert list(project.status()) == ["dotenv"]
    assert "given" in project.call("--uri", "given/lakehouse", "status").text
    project.folder = tmp_path / "plugins"
    assert list(project.status()) == ["dotenv"]


def test_a_broken_project_gets_one_line_that_quotes_no_secret(project):
    project.utility["config"] = {"ownrs": {"a": "b"}}
    project.save()
    project.call("status").refused("ownrs", "owners")
    (project.folder / "meltano.yml").write_text("plugins:\n  token: hunter2-secret: [\n")
    result = project.run("status").refused("meltano.yml")
    assert "hunter2" not in result.log and len(result.log.splitlines()) == 1


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("LAKEHOUSE_OWNER_ALERTS", '{"Ops": slack://hunter2}', ["'owner_alerts' of lakehouse", "JSON object"]),
        ("TARGET_LAKEHOUSE_STORAGE_OPTIONS", "{account_key: hunter2}", ["'storage_options' of target-lakehouse"]),
        ("LAKEHOUSE_MAX_RETRIES", "", ["'max_retries'", "whole number"]),
    ],
)
def test_a_variable_of_the_wrong_kind_is_named_and_not_quoted(project, variable, value, words):
    for command in ("status", "doctor"):
        result = project.call(command, **{variable: value})
        said = result.text + result.log
        assert result.code == 1 and all(word in said for word in words) and "hunter2" not in said


def test_a_follower_that_failed_in_its_first_run_is_listed_without_its_empty_dead_letter_table(project):
    write_table(project.lakehouse, "sales", {"id": [1]})
    at, failed = ago(minutes=1), {"extractor": "tap-sales", "error": "The hub is gone."}
    rows = audit_row("sales", at, "Failed", 1, table_version=0, **failed)
    write_audit(project.lakehouse, rows, audit_row("sales_undecodable", at, "Failed", **failed))
    assert list(project.status()) == ["sales"]


def test_a_remote_lakehouse_with_schemas_is_read_with_no_project(project, remote):
    lakehouse, _ = remote("onelake")
    lakehouse.load(snapshot([1, 2]), default_target_schema="dbo").ok()
    (project.folder / "meltano.yml").unlink()
    project.call("status").refused("--uri")
    env = {"TARGET_LAKEHOUSE_STORAGE_OPTIONS": json.dumps(lakehouse.storage_options)}
    [table] = project.call("status", "--json", "--uri", lakehouse.uri, **env).ok().json["tables"]
    assert (table["table"], table["state"], table["rows"]) == ("dbo.items", "ok", 2)
    for name in ("dbo.items", "items"):
        query = f"SELECT count(*) AS n FROM {name}"
        assert project.call("query", query, "--json", "--uri", lakehouse.uri, **env).ok().json == [{"n": 2}]


def test_the_nearest_owner_wins():
    owners = {"*": "all", "sales_*": "sales", "tap-hub": "hub", "dbo": {"sales_eu": "eu"}}
    settings = UtilitySettings.parse({"owners": owners})
    cases = [("dbo.sales_eu", "tap-hub"), ("dbo.sales_us", "tap-hub"), ("dbo.Sales_US", None), ("stock", None)]
    assert [settings.owner_of(*case) for case in cases] == ["eu", "hub", "sales", "all"]


@given(st.integers(0, 999), st.integers(0, 999), st.sampled_from(["{}h{}m", "{}H {}min", " {} hours {} minutes "]))
def test_a_length_of_time_is_read_as_typed(hours, minutes, form):
    assert parse_duration(form.format(hours, minutes)) == timedelta(hours=hours, minutes=minutes)


@pytest.mark.parametrize("text", ["", "26", "-1h", "1,5h", "1 month", "h", "1h" * 99])
def test_an_unclear_length_of_time_is_refused(text):
    with pytest.raises(ValueError, match="unit"):
        parse_duration(text)
