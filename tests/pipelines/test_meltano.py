import subprocess
import sys
import threading

import psutil
import pytest
import yaml

from lakehouse_sandbox.api import products
from lakehouse_sandbox.server import Reply
from tests.support.apis import PAGINATION, Api, from_request, items
from tests.support.meltano import Meltano
from tests.support.programs import PROJECT, finish, json_file, wait_for

ROWS = products(1351)


@pytest.fixture(scope="module")
def drf(tmp_path_factory):
    command = [sys.executable, "-P", PROJECT / "tests/support/drf.py", json_file(tmp_path_factory.mktemp("drf"), ROWS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        server.kill()


@pytest.fixture
def meltano(tmp_path):
    return Meltano(tmp_path)


@pytest.mark.parametrize(
    ("stream", "source_rows"),
    [
        ({"path": "page"}, 1351),
        ({"path": "cursor"}, None),
        ({"path": "capped-offset", "pagination": PAGINATION["offset"]}, 1351),
        ({"path": "capped-page", "pagination": PAGINATION["page"]}, 1351),
    ],
)
def test_django_rest_framework_is_loaded_whole(meltano, lakehouse, drf, stream, source_rows):
    meltano.run(url=drf, stream=stream).ok()
    assert lakehouse.rows() == ROWS
    assert lakehouse.last_audit("execution_status", "source_rows", "verified") == ("Succeeded", source_rows, True)


def test_second_run_replaces_the_table_and_adds_an_audit_row(meltano, lakehouse, drf):
    for _ in range(2):
        meltano.run(url=drf, stream={"path": "offset", "primary_keys": ["id"]}).ok()
    assert lakehouse.rows() == ROWS
    first, second = lakehouse.audit()
    assert first["pipeline_run_id"] != second["pipeline_run_id"]
    assert second.pop("run_timestamp") <= second.pop("finished_at")
    assert second | {"pipeline_run_id": None} == {
        "pipeline_run_id": None,
        "source_table": "offset",
        "rows_transferred": 1351,
        "execution_status": "Succeeded",
        "extractor": "tap-rest-paginated",
        "stream": "items",
        "target_table": "items",
        "load_method": "overwrite",
        "source_rows": 1351,
        "verified": True,
        "proof": "source_count",
        "rows_inserted": 1351,
        "rows_updated": 0,
        "rows_deleted": 1351,
        "rows_rejected": 0,
        "table_version": 1,
        "schema_changes": None,
        "error": None,
        "note": None,
        "error_kind": None,
    }


@pytest.mark.parametrize("on_request", [1, 4], ids=["in discovery", "half way"])
def test_broken_api_leaves_the_table_and_says_why(meltano, tap, lakehouse, host, on_request):
    url = host(api := Api("next_url", items(3)))
    lakehouse.load(tap.run(url).out).ok()
    api.rows, api.requests, api.before = items(50), [], from_request(on_request, Reply({"detail": "on fire"}, 500))
    assert meltano.run(url=url).code != 0
    assert (lakehouse.rows(), lakehouse.delta().version()) == (items(3), 0)
    status, kind, error = lakehouse.last_audit("execution_status", "error_kind", "error")
    assert (status, kind) == ("Failed", "source_unavailable")
    assert "500" in error
    assert "on fire" in error


@pytest.mark.parametrize(("victim", "reason"), [("tap", "killed"), ("meltano", "SIGTERM")])
def test_stopped_run_leaves_yesterdays_snapshot(meltano, tap, lakehouse, host, request, victim, reason):
    url = host(api := Api("next_url", items(3)))
    lakehouse.load(tap.run(url).out).ok()
    half_way, over = threading.Event(), threading.Event()
    request.addfinalizer(over.set)

    def hang(api, _):
        if len(api.requests) >= 4:
            half_way.set()
            over.wait()

    api.rows, api.requests, api.before = items(50), [], hang
    process = meltano.start(url=url)
    assert half_way.wait(60)
    # The target's note of its open run shows that it has started.
    wait_for(lambda: list(lakehouse.path.glob("Files/_lakehouse/open_runs/*.json")), "the target")
    children = psutil.Process(process.pid).children()
    if victim == "tap":
        next(child for child in children if "tap-rest-paginated" in " ".join(child.cmdline()[:2])).kill()
    else:
        process.terminate()
    assert finish(process).code != 0
    psutil.wait_procs(children, timeout=60)
    assert (lakehouse.rows(), lakehouse.delta().version()) == (items(3), 0)
    assert lakehouse.last_audit("execution_status", "error_kind") == ("Failed", "interrupted")
    assert reason in lakehouse.last_audit("error")


def test_secret_reaches_the_api_and_deselected_late_field_never_lands(meltano, lakehouse, host):
    api = Api("next_url", [*items(10), {"id": 11, "ssn": "x", "late": "y"}])
    env = {
        "TAP_REST_PAGINATED_AUTH_TYPE": "bearer",
        "TAP_REST_PAGINATED_AUTH_TOKEN": "s3cr3t",
        "TAP_REST_PAGINATED__SELECT": '["*.*", "!items.ssn"]',
    }
    project = yaml.safe_load((meltano.folder / "meltano.yml").read_text())
    project["plugins"]["extractors"][0]["config"]["headers"] = {"X-Dot.Key": "1"}
    (meltano.folder / "meltano.yml").write_text(yaml.safe_dump(project))
    assert "s3cr3t" not in meltano.run(url=host(api), **env).ok().log
    assert (api.requests[-1].headers["Authorization"], api.requests[-1].headers["X-Dot.Key"]) == ("Bearer s3cr3t", "1")
    assert list(lakehouse.types()) == ["id", "name", "late"]


def test_mistyped_setting_of_the_tap_is_audited(meltano, lakehouse):
    assert meltano.run(url="http://127.0.0.1:9", stream={"primary_key": ["id"]}).code
    assert lakehouse.last_audit("execution_status", "extractor") == ("Failed", "tap-rest-paginated")
    assert "Did you mean 'primary_keys'" in lakehouse.last_audit("error")
    assert lakehouse.last_audit("error_kind") == "configuration"


def test_configs_that_a_killed_meltano_leaves_are_private_and_go_with_the_next_run(meltano, lakehouse, host):
    release, runs = threading.Event(), meltano.folder / ".meltano/run"

    def api(request):
        if list(runs.rglob("tap.properties.json")) and next(runs.rglob("tap.properties.json")).stat().st_size:
            release.wait(120)  # discovery is over
        return Reply({"total": 1, "results": [{"id": 1}]})

    url = host(api)
    killed = meltano.start(url=url)
    wait_for(lambda: list(lakehouse.path.glob("Files/_lakehouse/open_runs/*.json")), "the load")
    processes = [psutil.Process(killed.pid), *psutil.Process(killed.pid).children(recursive=True)]
    for process in processes:
        process.kill()
    finish(killed)
    release.set()
    configs = list(runs.rglob("*.config.json"))
    assert [path.stat().st_mode & 0o077 for path in (runs, *configs)] == [0, 0, 0]
    meltano.run("run", "--force", "tap-rest-paginated", "target-lakehouse", url=url).ok()
    assert not list(runs.rglob("*.config.json"))
