"""The headline, the cards and the tables agree, whatever the last `lakehouse run` said."""

import os
import re
import shutil
import threading
import uuid

import pytest
from msgspec.structs import replace

from lakehouse_cli.jobs.run_store import RunStore
from lakehouse_cli.page import board as board_module
from lakehouse_cli.project.meltano_project import Project
from tests.lakehouse_cli.fixtures import PATIENCE, ago, audit_row, board, page_app, write_audit, write_table

RUN_ID = str(uuid.uuid4())


@pytest.fixture
def shop(project):
    project.add_api("items", "http://127.0.0.1:1")
    write_table(project.lakehouse, "items", {"id": [1]})
    return project


def job_run(project, state, status=None, **fields):
    """Save a `lakehouse run` of an hour ago, with an audit row of that status."""
    store = RunStore(Project(project.folder, None), "items")
    rows = [audit_row("items", ago(minutes=59), status, 7, pipeline_run_id=RUN_ID)] if status else []
    run = replace(store.new(RUN_ID, os.getpid()), started_at=ago(hours=1), finished_at=ago(minutes=58))
    store.save(replace(run, state=state, streams=rows, **fields))
    if rows:
        write_audit(project.lakehouse, *rows)


def shown(markup):
    headline = re.search(r'class="summary">(.*?)</p>', markup, re.DOTALL)[1]
    return " ".join(headline.split()), re.search(r'data-state="(\w+)"', markup)[1]


@pytest.mark.parametrize(
    ("state", "status", "later", "expected"),
    [
        ("failed", "Failed", "Succeeded", ("All is well.", "ok")),
        ("succeeded", "Succeeded", "Failed", ("1 table needs attention.", "failed")),
        ("failed", None, "Succeeded", ("All is well.", "ok")),
        ("failed", None, None, ("1 job needs attention.", "failed")),
        ("stopped", "Succeeded", None, ("All is well.", "ok")),
        ("busy", None, None, ("Nothing has been loaded yet.", "new")),
    ],
)
def test_a_later_run_by_any_other_program_decides(shop, state, status, later, expected):
    job_run(shop, state, status, error="Its words.")
    if later:
        write_audit(shop.lakehouse, audit_row("items", ago(minutes=5), later))
    assert shown(board(shop)) == expected


def test_a_job_that_never_had_a_table_shows_its_newest_failure(project):
    project.add_api("items", "http://127.0.0.1:1")
    earlier = audit_row("items", ago(hours=2), "Failed", error="404")
    write_audit(
        project.lakehouse, earlier, audit_row(None, ago(hours=1), "Failed", extractor="tap-items", error="no route")
    )
    card, _, tables = board(project).partition("</article>")
    assert "no route" in card and "404" not in card and tables.count('class="bar bad"') == 3


def test_a_step_that_fails_after_the_load_counts_in_the_headline(shop):
    shop.jobs[0]["tasks"].append("lakehouse:status")
    shop.save()
    job_run(shop, "failed", "Succeeded", error="<b>dbt</b> failed.")
    markup = board(shop)
    assert shown(markup) == ("1 job needs attention.", "failed")
    assert "another step failed" in markup and "&lt;b&gt;dbt" in markup


def test_a_failed_refresh_is_on_the_card_and_a_lakehouse_that_was_moved_has_no_loads(shop):
    job_run(shop, "succeeded", "Succeeded", refresh_errors=["The model is locked."])
    markup = board(shop)
    assert "Added 7 rows" in markup and "The model is locked." in markup and "All is well" not in markup
    assert "No service is running" in markup and "Next run" not in markup
    shutil.rmtree(shop.lakehouse.path)
    markup = board(shop)
    assert shown(markup) == ("Nothing has been loaded yet.", "new") and "7 rows" not in markup


def test_a_run_can_be_stopped_while_the_lakehouse_hangs_or_cannot_be_read(shop, monkeypatch):
    client, answers = page_app(shop).test_client(), threading.Event()

    def get(query=""):
        return client.get(f"/{query}", headers={"Authorization": "Bearer token"}).text

    def hang(*_):
        answers.wait(PATIENCE)
        raise OSError("no route")

    assert "Run now" in get("?page=-1&max_age=soon&table=nope&result=odd")
    monkeypatch.setattr(board_module, "History", hang)
    monkeypatch.setattr(board_module, "_PATIENCE_SECONDS", 0.01)
    job_run(shop, "running")
    assert "data-stop" in get("?max_age=15")
    answers.set()
    assert shown(markup := get()) == ("The lakehouse cannot be read.", "running") and "no route" in markup


def test_the_page_starts_while_the_lakehouse_is_down_and_shows_it_once_it_is_back(project):
    project.add_api("items", "http://127.0.0.1:1")
    project.lakehouse.path.write_text("a file where its folder belongs")
    client, signed = page_app(project).test_client(), {"Authorization": "Bearer token"}
    assert shown(client.get("/", headers=signed).text)[0] == "The lakehouse cannot be read."
    project.lakehouse.path.unlink()
    assert shown(client.get("/", headers=signed).text)[0] == "Nothing has been loaded yet."


def test_a_first_load_is_running_and_its_empty_dead_letter_table_is_not_listed(project):
    project.add_api("items", "http://127.0.0.1:1")
    running = {"finished_at": None, "table_version": None, "extractor": "tap-items"}
    at = ago(minutes=1)
    write_audit(
        project.lakehouse, *(audit_row(one, at, "Running", **running) for one in ("items", "items_undecodable"))
    )
    assert list(project.status()) == ["items"]
    assert shown(markup := board(project))[0] == "The first load is running." and "never" not in markup
