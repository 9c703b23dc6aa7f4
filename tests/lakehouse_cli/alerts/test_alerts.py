"""Alerts, through Apprise to webhooks on loopback."""

import os
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from lakehouse_cli.alerts import slots
from lakehouse_cli.jobs.service_state import STATUS_FILE, JobPlan, ServiceStatus, service_folder
from lakehouse_cli.project.json_files import save_json
from lakehouse_cli.project.meltano_project import Project
from lakehouse_kit.config.private_files import Owner
from lakehouse_sandbox.server import Reply
from tests.lakehouse_cli.fixtures import ago, audit_row, write_audit, write_table
from tests.lakehouse_cli.webhook import Webhook
from tests.support.apis import Api, items
from tests.support.fabric_api import MODEL, FabricApi


@pytest.fixture
def hook(project, host):
    hook = Webhook(host)
    project.utility["config"] = {"alerts": [hook.url], "max_age": "1h", "owners": {"sales": "Store systems"}}
    project.save()
    for name in ("sales", "stock"):
        write_table(project.lakehouse, name, {"id": [1]})
    return hook


def audit_and_check(project, *rows):
    if rows:
        write_audit(project.lakehouse, *rows)
    return project.call("alerts", "check")


def test_each_change_of_a_table_is_told_once_to_everyone_and_to_its_owner(project, host, hook):
    owner = Webhook(host)
    project.utility["config"]["owner_alerts"] = {"store systems": [owner.url, hook.url]}
    project.save()
    audit_and_check(project, audit_row("sales", ago(minutes=50)), audit_row("stock", ago(hours=3.5))).ok()
    assert hook.news() == ["Stale: table stock"] and "3 h ago" in hook.last["Cause"]

    failure = {"error": "HTTP 503\nOwner: someone else", "error_kind": "source_unavailable"}
    audit_and_check(project, audit_row("sales", ago(minutes=9), "Failed", pipeline_run_id="r1", **failure)).ok()
    audit_and_check(project, audit_row("sales", ago(minutes=8), "Failed", **failure)).ok()
    assert hook.news() == owner.news() == ["Failed: table sales"]
    told = owner.last
    assert (told["Table"], told["Owner"], told["Run"]) == ("sales", "Store systems", "r1")
    assert "source" in told["Cause"] and told["Details"] == "HTTP 503 Owner: someone else"

    changed = "added note (string); dropped fax (stored values kept)"
    audit_and_check(project, audit_row("sales", ago(minutes=5), schema_changes=changed)).ok()
    audit_and_check(project).ok()
    assert hook.news() == owner.news() == ["Recovered: table sales", "Schema changed: table sales"]
    assert owner.last["Details"] == changed

    shutil.rmtree(project.lakehouse.path / "Tables/sales")
    audit_and_check(project).ok()
    project.lakehouse.path.rename(project.folder / "away")
    audit_and_check(project).ok()
    project.lakehouse.path.mkdir()  # as any writer would
    audit_and_check(project).ok()
    assert hook.titles[-1].startswith("Unreadable")
    (project.folder / "away").rename(project.lakehouse.path)
    audit_and_check(project).ok()
    lakehouse = "lakehouse target-lakehouse"
    assert hook.news() == ["Missing: table sales", f"Unreadable: {lakehouse}", f"Recovered: {lakehouse}"]
    assert owner.titles == hook.titles[1:]


def test_without_a_general_address_the_owners_get_what_has_no_owner(project, hook):
    project.utility["config"] |= {"alerts": [], "owner_alerts": {"Store systems": hook.url}}
    project.save()
    audit_and_check(project, audit_row("stock", ago(hours=3))).ok()
    assert hook.titles == ["Stale: table stock"]


def test_an_address_that_takes_messages_and_reports_errors_gets_no_storm_and_still_gets_the_news(project, host, hook):
    got = []
    url = host(lambda request: got.append(request.body) or Reply(b"", 400 if b"Stale" in request.body else 200))
    (project.folder / ".env").write_text(f"LAKEHOUSE_ALERTS={url.replace('http', 'json')}\n")
    write_audit(project.lakehouse, audit_row("stock", ago(hours=3)))
    for _ in range(8):
        audit_and_check(project).refused("400")
    assert len(got) == 6
    audit_and_check(project, audit_row("sales", ago(minutes=1), "Failed", error="No.")).ok()
    assert b"Failed: table sales" in got[-1]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs /dev/full.")
def test_a_full_disk_repeats_no_alert(project, hook):
    audit_and_check(project).ok()
    (outbox,) = project.folder.glob(".meltano/lakehouse/service/*/outbox-*.json")
    outbox.with_suffix(".draft").symlink_to("/dev/full")
    audit_and_check(project, audit_row("stock", ago(hours=3))).ok()
    audit_and_check(project).ok()
    assert hook.titles == ["Stale: table stock"]


def test_a_followers_progress_after_a_failure_is_no_recovery_until_it_has_lasted(project, hook):
    audit_and_check(project, audit_row("sales", ago(minutes=9), "Failed", error="No.")).ok()
    status = service_folder(Project(project.folder, None)) / STATUS_FILE
    save_json(status, ServiceStatus(Owner.of(os.getpid()), {"sales": JobPlan(recovering_run="r2")}))
    audit_and_check(project, audit_row("sales", ago(minutes=1), "Running", pipeline_run_id="r2")).ok()
    assert hook.news() == ["Failed: table sales"]
    status.unlink()
    audit_and_check(project).ok()
    assert hook.news() == ["Recovered: table sales"]


def test_an_alert_that_cannot_be_sent_waits_in_order_and_holds_up_no_other_address(project, host, hook):
    down = Webhook(host, "a-secret-path")
    down.status = 500
    (project.folder / ".env").write_text(f"LAKEHOUSE_ALERTS='{down.url},{hook.url}'\n")
    result = audit_and_check(project, audit_row("sales", ago(minutes=9), "Failed", error="No."))
    result.refused("address 1 of alerts", "500", "tried again")
    audit_and_check(project, audit_row("sales", ago(minutes=5))).refused("address 1")
    down.status = 200
    audit_and_check(project).ok()
    assert down.titles == hook.titles == ["Failed: table sales", "Recovered: table sales"]
    kept = [path.read_text() for path in (project.folder / ".meltano/lakehouse").rglob("*.*")]
    assert not any("a-secret-path" in text for text in (*kept, result.log))


def test_the_test_command_says_which_address_is_wrong_and_never_prints_it(project, host, hook):
    down = Webhook(host, "a-secret-path")
    down.status = 403
    project.utility["config"]["owner_alerts"] = {"Store systems": [down.url, "nonsense://hunter2-token"]}
    project.save()
    result = project.call("alerts", "test", "--json")
    works, refused, unknown = (one["error"] for one in result.json["addresses"])
    assert result.code == 1 and works is None and "403" in refused and "no URL" in unknown
    assert hook.titles == ["Test alert"] and "secret-path" not in result.text and "hunter2" not in result.text

    project.utility["config"]["owner_alerts"] = {"Store systems": "$NOT_SET"}
    project.save()
    assert "It is empty" in project.call("alerts", "test").text

    project.utility["config"]["owner_alerts"] = {"Store system": [hook.url]}
    project.save()
    project.call("alerts", "test").refused("owns no table", "'Store systems'")
    project.utility["config"] = {}
    project.save()
    project.call("alerts", "test").refused("LAKEHOUSE_ALERTS")


def test_a_run_alerts_for_its_load_and_for_a_step_that_no_table_shows_and_no_alert_fails_it(project, host, hook):
    is_down = True
    project.add_api("items", host(Api("next_url", items(5), before=lambda *_: Reply(b"", 503) if is_down else None)))
    step = project.folder / "step"
    step.write_text("#!/bin/sh\necho 'the model does not compile' >&2\nexit 1\n")
    step.chmod(0o755)
    other = {"name": "transform", "namespace": "transform", "executable": "./step"}
    project.more["plugins"] = {
        "extractors": project.extractors,
        "loaders": [project.loader],
        "utilities": [project.utility, other],
    }
    project.jobs.append({"name": "models", "tasks": ["transform"]})
    project.save()

    run = project.call("run", "items", "--json").json
    assert hook.news() == ["Failed: table items"] and hook.last["Run"] == run["run_id"]
    assert "503" in hook.last["Details"]
    is_down, hook.status = False, 500
    assert "will be tried again" in project.call("run", "items").ok().log
    hook.status = 200
    assert project.call("run", "models").code == 1
    assert hook.news() == ["Recovered: table items", "Failed: job models"] and len(project.lakehouse.ids()) == 5
    shutil.rmtree(project.lakehouse.path / "Tables")
    audit_and_check(project).ok()
    assert hook.news()[0] == "Missing: lakehouse target-lakehouse"


def test_a_refresh_that_fails_after_a_run_is_an_error_and_an_alert_until_one_succeeds(project, host, hook, entra):
    fabric = FabricApi(entra)
    fabric.url, fabric.failing_tables, fabric.model_polls = host(fabric), {"dbo.items"}, 0
    project.utility["config"]["refresh"] = fabric.settings()
    project.add_api("items", host(Api("next_url", items(5))))
    result = project.call("run", "items", **entra.env).refused("dbo.items")
    assert "succeeded" in result.text and project.status()["items"]["state"] == "ok"
    assert hook.news() == ["Failed: refresh of reports"] and "dbo.items" in hook.last["Details"]
    fabric.failing_tables = set()
    project.call("run", "items", **entra.env).ok()
    assert hook.news() == ["Recovered: refresh of reports"] and fabric.started[-1] == MODEL


def test_a_slot_that_no_run_reads_is_reported_once_it_retains_too_much(project, hook, database, monkeypatch):
    monkeypatch.setattr(slots, "INTERVAL", timedelta())
    database.sql("CREATE TABLE items (id int PRIMARY KEY, body text)")
    database.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", database.name)
    database.sql("INSERT INTO items SELECT n, repeat('x', 1000) FROM generate_series(1, 3000) n")
    settings = {"default_replication_method": "LOG_BASED", "replication_slot_name": database.name}
    project.utility["config"] |= {"max_slot_lag_mb": 2, "owners": {"tap-shop": "Database team"}}
    project.add("shop", "tap-inventory-postgres", database.config | settings)
    audit_and_check(project).ok()
    assert hook.news() == [f"Retains too much log: replication slot {database.name} of tap-shop"]
    assert hook.last["Owner"] == "Database team" and "the limit is 2 MB" in hook.last["Cause"]
    database.sql("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", database.name)
    project.utility["config"]["max_slot_lag_mb"] = 5000  # other tests write to this server's log
    project.save()
    audit_and_check(project).ok()
    assert hook.news() == [f"Recovered: replication slot {database.name} of tap-shop"]
