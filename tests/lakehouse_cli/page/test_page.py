"""`serve`, in a real browser."""

import re
import shutil
from contextlib import contextmanager

import pytest
import requests
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from lakehouse_cli.jobs.run_store import RunStore
from lakehouse_cli.project.meltano_project import Project
from lakehouse_sandbox.server import Reply
from tests.lakehouse_cli.fixtures import PATIENCE, Gate, ago, audit_row, write_audit, write_events, write_table
from tests.support.programs import missing, wait_for

TOKEN = "a-token-for-the-tests-only"
HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>{{ 7 * 7 }}' + "x" * 200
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
        page = browser.new_page(reduced_motion="reduce")
        page.set_default_timeout(PATIENCE * 1000)
        yield page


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
    page.get_by_label("Token").fill("a-wrong-one")
    page.get_by_role("button", name="Open").click()
    expect(page.get_by_role("alert")).to_contain_text("not the right one")
    assert "sales" not in page.content()

    page.goto(link)
    expect(page.locator("#summary")).to_have_text("2 tables need attention.")
    assert page.url == url
    expect(page.locator("#tables tbody", has_text="3 days ago")).to_contain_text("Stale")
    expect(page.locator("#events tbody")).to_contain_text("10 min")
    expect(page.locator("#history .error")).to_have_text(HOSTILE)
    bars = page.locator("#tables tbody", has_text="sales").locator("rect").all()
    assert [float(bar.get_attribute("height")) for bar in bars] == [30, 15]
    assert page.title() == "Lakehouse" and page.locator("main img, main script").count() == 0

    page.set_viewport_size({"width": 360, "height": 740})
    wait_for(lambda: page.evaluate("innerWidth") == 360, "the narrow window")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    card = page.get_by_role("article", name="items")
    card.get_by_role("button", name="Run now").click()
    expect(card.get_by_role("progressbar")).to_be_visible()
    page.reload()
    expect(card.get_by_role("button", name="Running")).to_be_disabled()
    headers = {"Authorization": f"Bearer {link.partition('=')[2]}"}
    assert requests.post(f"{url}jobs/items/runs", headers=headers).status_code == 409
    api.opened.set()
    expect(card).to_contain_text("Loaded 15 rows, checked against the source.")
    expect(page.locator("#history tbody").first).to_contain_text("items")
    assert len(project.lakehouse.ids()) == 15 and api.runs == 1

    records = RunStore(Project(project.folder, None), "items")
    records.save(replace(records.read(), state="failed", error="<b>Closed for stocktaking</b>"))
    expect(card).to_contain_text("<b>Closed for stocktaking</b>")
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


def test_nothing_is_shown_or_started_without_the_token_or_from_another_site(project):
    project.add_api("items", "http://127.0.0.1:1")
    url = serve(project, LAKEHOUSE_TOKEN=TOKEN)
    assert url.startswith("http://127.0.0.1:") and TOKEN not in url
    signed = {"Authorization": f"Bearer {TOKEN}"}
    for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": "Bearer é"}, {"Cookie": f"token={TOKEN}"}):
        for method, path in (("GET", ""), ("GET", "jobs"), ("POST", "jobs/items/runs"), ("GET", f"?token={TOKEN}")):
            response = requests.request(method, url + path, headers=headers)
            assert response.status_code == 401 and "items" not in response.text
    assert requests.post(f"{url}jobs/items/runs", headers=signed | {"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert requests.get(f"{url}jobs/items/runs", headers=signed).status_code == 405
    for name in ("tap-items", "--help", "items%20tap-items", "..%2Fitems"):
        assert requests.post(f"{url}jobs/{name}/runs", headers=signed).status_code == 404

    assert "Nothing has been loaded yet." in requests.get(url, headers=signed).text
    assert 'data-state="new"' in requests.get(f"{url}jobs", headers=signed).text


def test_a_weak_token_or_a_taken_port_is_refused(project, host):
    project.call("serve", LAKEHOUSE_TOKEN="short-one").refused("16")
    taken = host(lambda _: Reply()).rpartition(":")[2]
    project.call("serve", "--port", taken).refused(taken, "--port")
