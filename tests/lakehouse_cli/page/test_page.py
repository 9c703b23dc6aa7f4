"""`serve`, in a real browser."""

import os
import re
import shutil
import threading
from contextlib import contextmanager
from datetime import timedelta
from urllib.parse import urlsplit

import msgspec
import psutil
import pytest
import requests
from playwright.sync_api import expect, sync_playwright
from werkzeug.serving import make_server

from lakehouse_cli.jobs.run_store import RunStore
from lakehouse_cli.jobs.service_state import JobPlan, NextRun, ServiceStatus, service_folder
from lakehouse_cli.project.meltano_project import Project
from lakehouse_kit.config.private_files import Owner
from lakehouse_sandbox.server import Reply
from tests.lakehouse_cli.fixtures import (
    PATIENCE,
    Gate,
    ago,
    audit_row,
    page_app,
    write_audit,
    write_events,
    write_table,
)
from tests.support.programs import missing, wait_for

TOKEN = "a-token-for-the-tests-only"
HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>{{ 7 * 7 }}' + "x" * 200
OVERFLOWING = """[...document.querySelectorAll("html, main th, main td, main p")]
    .filter(one => one.scrollWidth > one.clientWidth + 1).map(one => one.textContent)"""
ROUTES = [("GET", ""), ("GET", "run?id=1"), ("POST", "jobs/items/runs"), ("POST", "jobs/items/runs/1/stop")]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or missing("Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page():
    expect.set_options(timeout=PATIENCE * 1000)
    with chromium() as browser:
        context = browser.new_context(reduced_motion="reduce", timezone_id="America/Chicago")
        context.set_default_timeout(PATIENCE * 1000)
        yield context.new_page()


def serve(project, **env):
    process = project.start("serve", "--port", "0", **env)
    line = process.stdout.readline().decode()
    assert line, process.stderr.read()
    return re.search(r"http://\S+", line)[0]


def test_a_supervisor_signs_in_starts_a_load_and_sees_its_result(project, host, page):
    api = Gate()
    project.add_api("items", host(api))
    project.utility["config"] = {"owners": {"sales": HOSTILE}, "max_age": "1h"}
    project.save()
    for name in ("old", "shop"):
        write_table(project.lakehouse, name, {"id": [1]})
    write_events(project.lakehouse, "sales", [4, 5, 600])
    write_audit(
        project.lakehouse,
        audit_row("old", ago(days=3), rows=1),
        *(audit_row("sales", ago(minutes=minutes), rows=minutes) for minutes in (10, 20)),
        audit_row("shop", ago(minutes=5), "Failed", error=HOSTILE, schema_changes=HOSTILE, pipeline_run_id=HOSTILE),
    )
    link = serve(project)
    url, asked, crashes = link.partition("#")[0], [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: crashes.append(error))

    page.goto(url)
    page.get_by_label("Link or token").fill("a-wrong-one")
    page.get_by_role("button", name="Open").click()
    expect(page.get_by_role("alert")).to_contain_text("not the right one")
    assert "sales" not in page.content()

    page.goto(link)
    expect(page.locator("#summary")).to_have_text("2 tables need attention.")
    assert page.url == url
    expect(page.locator("#tables tbody", has_text="3 days ago")).to_contain_text("Stale")
    expect(page.locator("#events tbody")).to_contain_text("10 min")
    page.locator("#history").get_by_role("button", name="shop").click()
    expect(page.locator("#run .error")).to_have_text(HOSTILE)
    expect(page.locator("#run .id")).to_have_text(HOSTILE)
    page.keyboard.press("Escape")
    bars = page.locator("#tables tbody", has_text="sales").locator(".bar").all()
    assert [float(bar.get_attribute("height")) for bar in bars] == [30, 15]
    assert page.title() == "Lakehouse" and page.locator("body img, body script").count() == 0

    page.set_viewport_size({"width": 360, "height": 740})
    wait_for(lambda: page.evaluate("innerWidth") == 360, "the narrow window")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    card = page.get_by_role("article", name="items")
    card.get_by_role("button", name="Run now").click()
    expect(card.get_by_role("progressbar")).to_be_visible()
    page.reload()
    expect(card.get_by_role("button", name="Stop")).to_be_visible()
    headers = {"Authorization": f"Bearer {link.partition('=')[2]}"}
    assert requests.post(f"{url}jobs/items/runs", headers=headers).status_code == 409
    api.opened.set()
    expect(card).to_contain_text("Loaded 15 rows, checked against the source.")
    expect(page.locator("#history tbody").first).to_contain_text("items")
    assert len(project.lakehouse.ids()) == 15 and api.runs == 1

    records = RunStore(Project(project.folder, None), "items")
    assert not crashes and all(address.startswith(url) and "token" not in address for address in asked)

    other = f'<form method=post action="{url}jobs/items/runs"><button>Win</button></form><iframe src="{url}"></iframe>'
    page.goto(host(lambda _: Reply(other.encode(), headers={"Content-Type": "text/html"})))
    assert page.frame_locator("iframe").get_by_role("button", name="Run now").count() == 0
    with page.expect_response(f"{url}jobs/items/runs") as answer:
        page.get_by_role("button", name="Win").click()
    assert answer.value.status == 401 and not records.is_running
    page.wait_for_url(f"{url}jobs/items/runs")  # or it would interrupt the next navigation

    page.goto(url)
    expect(card).to_be_visible()
    project.started[0].terminate()
    project.started[0].wait(PATIENCE)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


@contextmanager
def served(project, token=TOKEN, port=0):
    """The page in this process, which saves its imports."""
    server = make_server("127.0.0.1", port, page_app(project, token), threaded=True)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}/"
    finally:
        server.shutdown()
        server.server_close()


def test_sign_out_holds_in_all_tabs_an_old_link_has_expired_and_a_notice_clears(project, page):
    project.add_api("items", "http://127.0.0.1:1")
    other, notice, button = page.context.new_page(), page.get_by_role("alert"), page.get_by_text("Run now")
    with served(project) as url:
        page.goto(f"{url}#token={TOKEN}")
        expect(button).to_be_visible()
        other.goto(url)
        other.get_by_text("Run now").wait_for()
        other.get_by_role("button", name="Sign out").click()
        for tab in (page, other):
            expect(tab.get_by_label("Link or token")).to_be_visible()
            assert "items" not in tab.content() and tab.evaluate("localStorage.length") == 0
        other.close()

        page.get_by_label("Link or token").fill(f" {url}#token={TOKEN} ")
        page.keyboard.press("Enter")
        expect(button).to_be_visible()
        page.context.set_offline(True)
        button.click()
        expect(notice).to_contain_text("does not answer")
        page.context.set_offline(False)
        expect(notice).to_be_hidden()
        expect(button).to_be_enabled()

    with served(project, f"new-{TOKEN}", urlsplit(url).port):
        page.reload()
        expect(notice).to_contain_text("link has expired")
        page.goto(f"{url}#token=new-{TOKEN}")
        expect(button).to_be_visible()
        expect(notice).to_be_hidden()


def test_an_earlier_failure_is_found_by_filter_page_and_bar_and_a_phone_shows_it_all(project, page):
    project.add_api("sales", "http://127.0.0.1:1")
    project.utility["config"] = {"time_zone": "Asia/Tokyo", "owners": {"sales": "Store systems"}}
    project.save()
    noon, lost = ago(days=1).replace(hour=12, minute=0), {"error_kind": "source_unavailable", "error": "[Errno 111]"}
    times = [noon + timedelta(minutes=minutes) for minutes in range(1, 17)]
    for name in ("sales", "a_table_with_a_rather_long_name_indeed"):
        write_table(project.lakehouse, name, {"id": [1]})
    write_audit(
        project.lakehouse,
        audit_row("a_table_with_a_rather_long_name_indeed", ago(hours=1), rows=1_234_567_890, proof="source_count"),
        audit_row("sales", noon - timedelta(hours=1), rows=1109, rows_inserted=609, schema_changes="added till (long)"),
        audit_row(None, noon, "Failed", extractor="tap-sales", pipeline_run_id="the-failure", **lost),
        *(audit_row("sales", at, rows=5) for at in times),
        *(audit_row("sales_undecodable", at, extractor="tap-sales", table_version=None) for at in times),
    )
    plan = JobPlan(NextRun(noon + timedelta(days=2, minutes=30), "schedule"))
    status = ServiceStatus(Owner.of(os.getpid()), {"sales": plan})
    (service_folder(Project(project.folder, None)) / "status.json").write_bytes(msgspec.json.encode(status))
    rows, dialog = page.locator("#history tbody"), page.get_by_role("dialog")
    with served(project) as url:
        page.set_viewport_size({"width": 360, "height": 740})
        page.goto(f"{url}#token={TOKEN}")
        expect(page.get_by_role("article")).to_contain_text(re.compile(r"Next run: \d+ \w+, 21:30"))
        text = page.locator("main").inner_text()
        assert "Asia/Tokyo" in text and "undecodable" not in text and "No service" not in text
        plot = page.locator("#tables tbody", has_text="Store systems")
        assert re.search(r"up to 609\s+\d+ \w+, 20:00 . \d+ \w+, 21:16", plot.inner_text())
        expect(rows.first.get_by_text("3.0 s")).to_be_visible()
        assert page.evaluate(OVERFLOWING) == []

        page.get_by_role("combobox", name="Table").select_option("sales")
        expect(rows.first).to_contain_text("21:16")
        page.get_by_role("button", name="Older").click()
        expect(rows).to_have_count(3)
        rows.last.click()
        expect(dialog).to_contain_text(re.compile(r"Added 609 rows.*1,109.*added till", re.DOTALL))
        dialog.get_by_role("button", name="Close").click()
        page.get_by_role("combobox", name="Result").select_option("Failed")
        expect(rows).to_have_text([re.compile("21:00.*The source could not be reached", re.DOTALL)])
        plot.locator(".bar.bad").click()
        expect(dialog).to_contain_text(re.compile(r"the-failure.*\[Errno 111\]", re.DOTALL))


def test_a_failure_is_in_plain_words_a_reload_is_confirmed_and_a_hanging_run_is_stopped(project, host, page):
    api = Gate()
    project.add_api("items", host(api))
    project.utility["config"] = {"owners": {"items": "Buying"}}
    project.save()
    write_table(project.lakehouse, "items", {"id": [1]})
    failure = audit_row("items", ago(hours=1), "Failed", error="Use --full-refresh.", error_kind="reload_required")
    write_audit(project.lakehouse, audit_row("items", ago(hours=2.5), rows=1), failure)
    card, store = page.get_by_role("article"), RunStore(Project(project.folder, None), "items")
    with served(project) as url:
        page.goto(f"{url}#token={TOKEN}")
        expect(card).to_contain_text("loaded again. The table keeps its last load, from 2 h ago. Tell Buying.")
        expect(card.get_by_text("--full-refresh")).to_be_hidden()
        card.get_by_text("Technical details").click()
        expect(card.get_by_text("--full-refresh")).to_be_visible()
        card.get_by_role("button", name="Reload everything").click()
        page.get_by_role("button", name="Cancel").click()
        assert store.read() is None
        try:
            card.get_by_role("button", name="Reload everything").click()
            page.get_by_role("dialog").get_by_role("button", name="Reload everything").click()
            expect(card).to_contain_text(re.compile(r"Running\s+for \d+ s"))
            wait_for(lambda: api.runs, "the source to hang", PATIENCE)
            assert "--full-refresh" in psutil.Process(store.read().pid).cmdline()
            card.get_by_role("button", name="Stop").click()
            expect(card).to_have_attribute("data-state", "stopped")
        finally:
            api.opened.set()
        expect(card).to_contain_text("keeps its last load")
        assert store.read().was_stopped and project.lakehouse.ids() == [1]


def test_nothing_is_shown_or_started_without_the_token_or_from_another_site(project):
    project.add_api("items", "http://127.0.0.1:1")
    url = serve(project, LAKEHOUSE_TOKEN=TOKEN)
    assert url.startswith("http://127.0.0.1:") and TOKEN not in url
    signed = {"Authorization": f"Bearer {TOKEN}"}
    for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": "Bearer é"}, {"Cookie": f"token={TOKEN}"}):
        for method, path in (*ROUTES, ("GET", f"?token={TOKEN}")):
            response = requests.request(method, url + path, headers=headers)
            assert response.status_code == 401 and "items" not in response.text
    assert requests.post(f"{url}jobs/items/runs", headers=signed | {"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert requests.get(f"{url}jobs/items/runs", headers=signed).status_code == 405
    for name in ("tap-items", "--help", "items%20tap-items", "..%2Fitems"):
        assert requests.post(f"{url}jobs/{name}/runs", headers=signed).status_code == 404

    assert "Nothing has been loaded yet." in requests.get(url, headers=signed).text
    assert 'data-state="new"' in requests.get(url, headers=signed).text


def test_a_weak_token_or_a_taken_port_is_refused(project, host):
    project.call("serve", LAKEHOUSE_TOKEN="short-one").refused("16")
    taken = host(lambda _: Reply()).rpartition(":")[2]
    project.call("serve", "--port", taken).refused(taken, "--port")
