"""The refresh after a load, and `lakehouse refresh`, against a stand-in for Fabric and Power BI."""

import socket
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_cli.project.context import CliContext
from lakehouse_cli.refresh import api, refresh_after_load
from lakehouse_cli.refresh.sql_endpoint import batches
from lakehouse_sandbox.server import Reply
from tests.lakehouse_cli.fixtures import audit_row, write_audit, write_table
from tests.support.apis import Api, items
from tests.support.entra import SECRET
from tests.support.fabric_api import ENDPOINT, MODEL, OTHER_MODEL, WORKSPACE, FabricApi
from tests.support.key_vault import vault as vault
from tests.support.programs import BIN, run
from tests.support.singer import snapshot

AUDIT = "dbo.pipeline_audit_log"


@pytest.fixture
def waits(monkeypatch):
    """The client's sleeps, which move its clock and take no time."""
    slept = []
    monkeypatch.setattr(
        api, "time", SimpleNamespace(sleep=slept.append, monotonic=lambda: time.monotonic() + sum(slept))
    )
    return slept


@pytest.fixture
def fabric(entra, host, project, monkeypatch, waits):
    stand_in = FabricApi(entra)
    stand_in.url = host(stand_in)
    for name, value in entra.env.items():
        monkeypatch.setenv(name, value)
    configure(project, stand_in.settings())
    return stand_in


def configure(project, refresh):
    project.utility["config"] = {"refresh": refresh}
    project.save()


def load(project, *tables, inserted=1, also=(), **fields):
    """Leave what a run would, and refresh after it."""
    at = datetime.now(UTC)
    fields = {"rows_inserted": inserted, "table_version": 0} | fields
    rows = [audit_row(table, at, **fields) for table in tables] + [audit_row(table, at, "Failed") for table in also]
    for table in tables:
        write_table(project.lakehouse, table.replace(".", "/"), {"id": [1]})
    write_audit(project.lakehouse, *rows)
    return after(project, rows)


def after(project, rows):
    with click.Context(click.Command("run")) as context:
        context.meta["lakehouse.project"] = str(project.folder)
        return refresh_after_load(CliContext(), rows)


def test_a_job_step_refreshes_once_with_secrets_from_key_vault(project, fabric, vault, host, monkeypatch):
    """Plain `meltano run`, with the vault's sign-in only in `.env`."""
    (project.folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in vault.sign_in().items()))
    for name in vault.sign_in():
        monkeypatch.delenv(name)
    auth = vault.entra.auth("secret") | {"client_secret": vault.add("app", SECRET)}
    configure(project, fabric.settings(auth=auth))
    fabric.model_polls = 0
    project.add_api("items", host(Api("next_url", items(3))))
    run([BIN / "meltano", "run", "items", "lakehouse:refresh"], cwd=project.folder).ok()
    assert fabric.started == [["dbo.items", AUDIT], MODEL] and fabric.history[MODEL][0]["status"] == "Completed"
    vault.reads.clear()
    assert after(project, project.lakehouse.audit()) == [] and len(fabric.started) == 2 and vault.reads == []
    assert project.call("refresh", "--json").ok().json["ok"] and len(fabric.started) == 4 and vault.reads == ["app"]


def test_only_a_change_is_worth_a_refresh(project, fabric):
    configure(project, {})
    assert load(project, "earlier") == []
    configure(project, fabric.settings())
    assert load(project, "orders", inserted=0) == []
    assert load(project, "export", table_version=None) == []  # a file
    assert after(project, [audit_row("elsewhere", datetime.now(UTC), rows_inserted=5)]) == []  # another lakehouse
    assert fabric.requests == fabric.entra.requests == []
    assert load(project, "orders", "sales.lines") == []
    write_table(project.lakehouse, "orders_rejected", {"id": [1]})
    assert load(project, "orders", inserted=0, rows_rejected=1) == []
    assert fabric.started == [["dbo.orders", AUDIT, "sales.lines"], MODEL, ["dbo.orders_rejected", AUDIT], MODEL]


def test_after_a_partly_failed_job_the_models_wait_for_the_next_good_run(project, fabric):
    assert load(project, "orders", also=["lines"]) == []
    assert fabric.started == [["dbo.orders", AUDIT]]
    assert load(project, "lines", inserted=0) == []
    assert fabric.started[1:] == [MODEL]


def test_a_failed_model_is_reported_and_alone_is_tried_again(project, fabric):
    configure(project, fabric.settings(semantic_model_ids=[MODEL, f"{ENDPOINT}/{OTHER_MODEL}", f" {MODEL} "]))
    fabric.failing_models = {MODEL}
    [line] = load(project, "orders")
    assert MODEL in line and "Failed (ModelRefreshFailed_CredentialsNotSpecified)" in line
    assert any(f"groups/{ENDPOINT}/datasets/{OTHER_MODEL}" in request.path for request in fabric.requests)
    fabric.failing_models = set()
    assert load(project, "orders", inserted=0) == []
    assert sorted(fabric.started[1:3]) == [MODEL, OTHER_MODEL] and fabric.started[3:] == [MODEL]


@pytest.mark.parametrize("polls", [None, 2])
def test_a_table_that_fails_to_sync_holds_the_models_back_unless_it_is_someone_elses(project, fabric, polls):
    fabric.sync_polls, fabric.failing_tables = polls, {"dbo.orders", "dbo.theirs"}
    [line] = load(project, "orders", "lines")
    assert "1 table failed: dbo.orders (DeltaTableNotFound: No log)" in line and "no semantic model" in line
    assert MODEL not in fabric.started
    fabric.failing_tables = {"dbo.theirs"}
    assert load(project, "lines", inserted=0) == [] and fabric.started[-1] == MODEL


@pytest.mark.parametrize(("status", "failures"), [("Success", 0), ("Failure", 1)])
def test_an_answer_may_name_a_table_without_its_schema(project, fabric, status, failures):
    fabric.failures = [
        Reply({"value": [{"tableName": "Orders", "status": status}, {"tableName": AUDIT, "status": "NotRun"}]})
    ]
    assert len(load(project, "shop.orders")) == failures


def test_many_tables_take_several_requests(project, fabric):
    assert load(project, *(f"t{number}" for number in range(26))) == []
    assert list(map(len, fabric.started[:-1])) == [25, 2]


@given(st.sets(st.tuples(st.sampled_from("abc"), st.integers(0, 99).map(str)), max_size=80))
def test_each_table_is_in_one_request_of_at_most_25(tables):
    sent = [[(one["schema"], name) for one in batch for name in one["tableNames"]] for batch in batches(tables)]
    assert [table for batch in sent for table in batch] == sorted(tables) and all(0 < len(one) <= 25 for one in sent)


def test_the_token_goes_to_no_other_origin(project, fabric, host):
    seen = []
    fabric.sync_polls, fabric.regional_url = 1, host(lambda request: seen.append(request) or Reply({}))
    assert load(project, "orders") == [] and fabric.started[-1] == MODEL
    fabric.failures = [Reply({}, 307, {"Location": fabric.regional_url})]
    assert "307" in load(project, "orders")[0] and seen == []


def test_it_waits_as_long_as_it_is_asked_to(project, fabric, waits):
    fabric.failures = [Reply({}, status, {"Retry-After": str(wait)}) for status, wait in ((429, 7), (503, 8), (409, 9))]
    assert load(project, "orders") == [] and waits[:3] == [7, 8, 9]


def test_a_refresh_that_began_before_the_load_is_followed_by_another(project, fabric):
    fabric.model_polls = 3
    fabric.begin_refresh(MODEL)
    assert load(project, "orders") == []
    assert [entry["status"] for entry in fabric.history[MODEL]] == ["Completed"] * 2


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"failures": [Reply({}, 429, {"Retry-After": "7200"})]}, "429, and asks to wait 2 h"),
        ({"failures": [Reply({}, 500)] * 5}, "500"),
        ({"failures": [Reply({"errorCode": "No", "message": f"{SECRET}-access-0"}, 403)]}, "(No: ***). Make the"),
        ({"failures": [Reply(b"<html>")]}, "not one that the API gives"),
        ({"failures": [Reply({"value": []})]}, "dbo.orders (it is not in Fabric's answer)"),
        ({"failures": [Reply(b"", 202)]}, "named no operation"),
        ({"sync_polls": 0, "operation_error": {"errorCode": "Timeout"}}, "the refresh failed (Timeout)"),
        ({"sync_polls": 10**6}, "raise refresh.timeout"),
        ({"model_polls": 10**6}, "raise refresh.timeout"),
        ({"history": {MODEL: [{"status": "Completed"}] * 8}}, "Too many refreshes in 24 hours"),
    ],
)
def test_a_failure_is_one_redacted_line(project, fabric, state, words):
    configure(project, fabric.settings(timeout="1m"))
    vars(fabric).update(state)
    [line] = load(project, "orders")
    assert words in line and SECRET not in line and "\n" not in line


def test_a_model_is_not_asked_twice_when_the_first_request_may_have_counted(project, fabric):
    configure(project, fabric.settings(sql_endpoint_id=None, semantic_model_ids=MODEL))
    fabric.failures = [Reply({}, 429), Reply({}, 500)]
    assert "500" in load(project, "orders")[0] and len(fabric.requests) == 2


def test_an_api_that_is_down_or_silent_is_reported(project, fabric):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        configure(project, fabric.settings(fabric_url=url, timeout="1s"))
        assert "Connection refused" in load(project, "orders")[0]
        port.listen()
        assert "did not answer in time" in load(project, "orders")[0]


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"workspace_id": "Sales"}, "'refresh.workspace_id' has 'Sales', which is no GUID"),
        ({"semantic_models": [MODEL]}, "Did you mean 'semantic_model_ids'?"),
        ({"sql_endpoint_id": None, "semantic_model_ids": []}, "names nothing to refresh"),
        ({"timeout": 30}, "not a length of time"),
        ({"fabric_url": "ftp://127.0.0.1"}, "https://"),
        ({"auth": None}, "Set refresh.auth"),
        ({"sql_endpoint_id": WORKSPACE}, "404 (ItemNotFound"),
    ],
)
def test_a_wrong_setting_fails_only_the_refresh(project, fabric, wrong, words):
    configure(project, fabric.settings(**wrong))
    [line] = load(project, "orders")
    assert words in line and list(project.status()) == ["orders"]
    project.call("refresh").refused(words)


def test_the_command_takes_tables_and_says_what_it_did(project, fabric):
    configure(project, {"auth": fabric.settings()["auth"]})
    assert load(project, "orders", "lines") == []
    project.call("refresh").refused("no setting 'refresh'")
    configure(project, fabric.settings())
    write_table(project.lakehouse, "theirs", {"id": [1]})
    project.call("refresh", "odrers").refused("No table matches")
    assert "1 table" in project.call("refresh", "ORD*").ok().text
    project.call("refresh").ok()
    assert project.call("refresh", "--if-changed").ok().text.count("No table has changed") == 2
    assert fabric.started == [["dbo.orders"], MODEL, ["dbo.lines", "dbo.orders", AUDIT], MODEL]


def test_it_shares_the_sign_in_of_the_loader(project, fabric, remote):
    lakehouse, _ = remote("onelake")
    lakehouse.load(snapshot([1])).ok()
    options = fabric.entra.storage_options("pem", lakehouse.storage_options)
    project.loader["config"] = {"uri": lakehouse.uri, "storage_options": options}
    configure(project, fabric.settings(auth=None))
    assert after(project, lakehouse.audit()) == []
    assert fabric.started == [["dbo.items", AUDIT], MODEL]
