"""What `runs` and the page list, and the plain words for it."""

import pytest

from lakehouse_cli.tables.plain_words import plain_cause, plain_changes
from lakehouse_kit import ErrorKind
from tests.lakehouse_cli.fixtures import ago, audit_row, write_audit, write_table


def listed(project, *args):
    return [(*run["tables"], run["execution_status"]) for run in project.call("runs", "--json", *args).ok().json]


def test_a_failure_with_no_table_is_in_the_history_of_each_table_that_it_did_not_reach(project):
    shop = {"extractor": "tap-shop"}
    write_audit(
        project.lakehouse,
        audit_row("a", ago(hours=6), **shop),
        audit_row("b", ago(hours=5), **shop),
        audit_row("c", ago(hours=4)),
        audit_row(None, ago(hours=3), "Failed", **shop),
        audit_row("a", ago(hours=2), pipeline_run_id="half", **shop),
        audit_row(None, ago(hours=1), "Failed", pipeline_run_id="half", **shop),
        audit_row(None, ago(minutes=1), "Failed", extractor="tap-new"),
    )
    assert listed(project, "--failed") == [("(tap-new)", "Failed"), ("b", "Failed"), ("a", "b", "Failed")]
    assert listed(project, "--table", "a") == [("a", "Succeeded"), ("a", "b", "Failed"), ("a", "Succeeded")]
    assert listed(project, "--table", "c") == [("c", "Succeeded")]


def test_a_dead_letter_row_is_listed_only_if_it_has_rows_or_a_failure_of_its_own(project):
    runs = [("Succeeded", "Succeeded", 0), ("Failed", "Failed", 0), ("Succeeded", "Succeeded", 2)]
    for hours, (status, its_status, rows) in enumerate([*runs, ("Succeeded", "Failed", 0)]):
        at = ago(hours=hours + 1)
        write_audit(project.lakehouse, audit_row("s", at, status, 9), audit_row("s_undecodable", at, its_status, rows))
    assert listed(project, "--table", "s_*") == [("s_undecodable", "Succeeded"), ("s_undecodable", "Failed")]
    assert len(listed(project)) == 6


def test_rows_that_the_table_already_had_are_not_counted(project):
    write_table(project.lakehouse, "sales", {"id": [1]})
    write_audit(project.lakehouse, audit_row("sales", ago(hours=1), rows=1109, rows_inserted=609))
    for command in ("runs", "status"):
        assert " 609 " in (text := project.call(command).text) and "1,109" not in text
    [entry] = project.call("runs", "--json").json
    assert plain_changes([entry]) == "Added 609 rows"
    assert plain_changes([entry | {"rows_inserted": 0}]) == "No new rows"
    assert plain_changes([entry | {"rows_updated": 1, "rows_deleted": 2}]).endswith("updated 1 row, deleted 2 rows")
    assert plain_changes([entry | {"load_method": "overwrite", "rows_deleted": 500}]) == "Loaded 609 rows"


@pytest.mark.parametrize(
    ("rows", "method", "words"),
    [
        (0, "upsert", "keeps its last load, from 3 h ago"),
        (5, "upsert", "and also the changes that were saved before the failure"),
        (5, "overwrite", "now has only the 5 rows"),
    ],
)
def test_status_says_what_a_failed_table_holds_though_a_later_failure_wrote_nothing(project, rows, method, words):
    write_table(project.lakehouse, "a", {"id": [1]})
    write_audit(
        project.lakehouse,
        audit_row("a", ago(hours=4), "Failed", 7, error="long ago"),
        audit_row("a", ago(hours=3.5), rows=1),
        audit_row("a", ago(hours=2), "Failed", rows, load_method=method, error="cut off"),
        audit_row("a", ago(hours=1), "Failed", error="no route"),
    )
    assert words in project.call("status").text


def test_each_kind_of_error_has_its_own_words_and_an_unknown_one_has_some():
    assert len({plain_cause(str(kind)) for kind in ErrorKind} | {plain_cause(None)}) == len(ErrorKind) + 1
    assert plain_cause("from_a_later_release") == plain_cause(None)
