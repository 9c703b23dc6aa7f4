"""`lakehouse init` and `lakehouse add-source`. tests/manual follows docs/new-project.md."""

import json
import shutil
import sqlite3
import stat
from contextlib import closing
from unittest import mock

import pytest
import yaml

from lakehouse_cli.commands import add_source
from lakehouse_cli.new_project import connectors
from lakehouse_cli.project.meltano_project import Project
from tests.support.apis import Api, items
from tests.support.key_vault import vault as vault
from tests.support.programs import BIN, PROJECT, run

PASSWORD = "p$W ${HOME}#'\"\\x"


@pytest.fixture
def quick_about():
    """Gives what `--about` would, without a process for each connector."""
    locks = [json.loads(path.read_text()) for path in PROJECT.glob("plugins/*/*.lock")]
    by_path = {str(BIN / lock["executable"]): lock for lock in locks}
    with mock.patch.multiple(connectors, about=by_path.get, definition=dict):
        yield


@pytest.fixture
def empty(project):
    """The project's folder with nothing in it."""
    shutil.rmtree(project.folder / "plugins")
    (project.folder / "meltano.yml").unlink()
    return project


def files(project):
    return {path: path.read_bytes() for path in project.folder.rglob("*") if path.is_file()}


def sqlite_file(path, first_id):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"CREATE TABLE orders (id INTEGER PRIMARY KEY); INSERT INTO orders VALUES ({first_id})")


def test_two_databases_with_one_table_name_load_from_a_moved_project_with_nothing_on_the_path(empty, database):
    database.sql(f"ALTER ROLE {database.role} PASSWORD %s", PASSWORD)
    database.sql("""CREATE SCHEMA main; GRANT USAGE ON SCHEMA main TO PUBLIC; CREATE TABLE main."left.out" (id int);
        CREATE TABLE main.orders AS SELECT 1 AS id, '{"city": "York"}'::jsonb AS address""")
    database.sql("CREATE TABLE main.hidden (id int); REVOKE ALL ON main.hidden FROM " + database.role)
    first, moved = empty.folder / "first", empty.folder / "moved $HERE"
    empty.call("init", first).ok()
    sqlite_file(first / "till.db", 2)
    url = f"postgresql://{database.role}:{PASSWORD}@127.0.0.1:{database.server.port}/{database.name}"
    added = empty.call("add-source", "--project", first, "--name", "web", "--select", "*-orders", stdin=url).ok()
    empty.call("add-source", "--project", first, "sqlite:///first/till.db").ok()
    assert "web.main_orders" in added.text and "p$W" not in added.text + (first / "meltano.yml").read_text()
    assert "Warning: The role may not read 1 of the tables, such as main-hidden" in added.log
    assert stat.S_IMODE((first / ".env").stat().st_mode) == 0o600

    first.rename(moved)
    run([BIN / "meltano", "--cwd", moved, "run", "web", "till"], env={"PATH": "/usr/bin:/bin"}).ok()
    sql = "SELECT web.id, address__city, till.id AS other FROM web.main_orders web, till.main_orders till"
    assert empty.call("query", "--project", moved, sql).ok().text.split()[3:] == ["1", "York", "2"]
    assert set(empty.status("--project", moved)) == {"web.main_orders", "till.main_orders"}


def test_a_new_project_is_healthy_and_says_what_to_do_next(empty, quick_about):
    assert "cd " not in empty.call("init", ".", "--time-zone", "Asia/Tokyo").ok().text
    assert "no source yet" in empty.call("doctor").ok().text
    assert "No run is on record" in empty.call("status").ok().text
    made = Project(empty.folder, None)
    assert made.extractors == list(connectors.TAPS) and made.config("target-lakehouse")["unnest"]
    assert (made.config("lakehouse")["time_zone"], made.config("lakehouse")["max_age"]) == ("Asia/Tokyo", "26h")


def test_init_adds_only_what_is_missing(empty, quick_about):
    mine = {"meltano.yml": "# mine", ".env": "A=1", ".gitignore": ".env\r\n*.log"}
    for name, text in mine.items():
        (empty.folder / name).write_bytes(text.encode())
    empty.call("init", ".").ok()
    after = files(empty)
    assert after[empty.folder / "meltano.yml"] == b"# mine" and after[empty.folder / ".env"].startswith(b"A=1\n")
    assert after[empty.folder / ".gitignore"] == b".env\r\n*.log\n.meltano/\n.venv/\n/lakehouse/\n"
    with mock.patch.object(connectors, "about", side_effect=AssertionError):  # each has its lock file
        assert "Nothing was changed" in empty.call("init", ".").ok().text and files(empty) == after


def test_a_missing_lock_file_is_not_looked_up_on_the_hub(empty, quick_about, host, monkeypatch):
    seen = []
    monkeypatch.setenv("MELTANO_HUB_API_ROOT", host(Api("next_url", [], before=lambda _, one: seen.append(one))))
    empty.call("init", ".").ok()
    (empty.folder / "plugins/utilities/lakehouse--lakehouse.lock").unlink()
    empty.call("status").refused("utility lakehouse has no lock file", "`lakehouse init .`")
    empty.call("init", ".").ok()
    assert empty.call("status").ok() and not seen


def test_a_project_needs_no_id(tmp_path):
    (tmp_path / "meltano.yml").write_text("jobs: []")
    (tmp_path / ".meltano").mkdir()
    (tmp_path / ".meltano/analytics.json").write_text('{"project_id": "old"}')  # as `meltano invoke` leaves it
    assert Project(tmp_path, None).job_names == [] and (tmp_path / "meltano.yml").read_text() == "jobs: []"


def test_an_unclosed_quote_would_swallow_a_new_variable(project):
    (project.folder / ".env").write_text("A='open\n")
    with mock.patch.object(add_source, "probe", return_value=([], [])):
        project.call("add-source", "mysql://u:hush@127.0.0.1/shop").refused("quote in it is not closed")
    assert (project.folder / ".env").read_text() == "A='open\n" and "shop" not in Project(
        project.folder, None
    ).job_names


def test_init_refuses_an_unknown_time_zone(empty):
    empty.call("init", "new", "--time-zone", "Mars/Base").refused("no time zone", "IANA")
    assert not files(empty)


def test_a_source_takes_nothing_from_its_connectors_own_entry(project):
    own = {"sqlalchemy_url": "mysql://other", "streams": {"low": {"query": "SELECT 1"}}}
    project.extractors.append(project._plugin("tap-sql", "tap-sql", own) | {"select": ["low.*"]})
    project.save()
    (project.folder / ".env").write_text("TAP_SQL_PASSWORD=other")
    sqlite_file(project.folder / "shop.db", 1)
    project.call("add-source", "sqlite:///shop.db", "--schedule", "hourly").ok()

    made = Project(project.folder, None)
    config = made.config("tap-shop")
    assert config["sqlalchemy_url"] == f"sqlite:///{project.folder}/shop.db"
    assert made.config("tap-sql")["password"] and not (config.get("streams") or config.get("password"))
    assert not made.has_catalog_rules("tap-shop") and made.executable("tap-shop") == str(BIN / "tap-sql")
    assert config["batch_config"]["encoding"]["format"] == "parquet"
    assert made.config("target-shop")["delete_batch_files"]
    schedules = yaml.safe_load((project.folder / "meltano.yml").read_text())["schedules"]
    assert schedules == [{"name": "shop", "job": "shop", "interval": "@hourly"}]


def test_meltano_gives_an_api_the_secrets_that_were_tested(project, host):
    seen, lock = [], project.folder / "plugins/extractors/tap-rest-paginated--lakehouse.lock"
    lock.unlink()  # as for a tap that was installed later
    url = host(Api("next_url", items(3), before=lambda _, request: seen.append(request)))
    options = "--set", "auth.type=bearer", "--ask", "auth.token", "--ask", "params.sig", "--schedule", "none"
    project.call("add-source", f"{url}/items?q=$A", *options, stdin=f"t0ken$A\n{PASSWORD}\n").ok()
    assert lock.exists()  # or Meltano would look for it on the network
    config = Project(project.folder, None).config("tap-items")
    assert config["streams"][0]["params"] == {"q": "$A", "sig": PASSWORD} == dict(seen[0].params)
    assert f"Bearer {config['auth']['token']}" == "Bearer t0ken$A" == seen[0].headers["Authorization"]
    assert "schedules" not in (project.folder / "meltano.yml").read_text()


def test_the_sign_in_to_key_vault_may_be_in_meltano_yml(project, host, vault, monkeypatch):
    path, seen = project.folder / "meltano.yml", []
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"env": vault.sign_in()}))
    for name in vault.sign_in():
        monkeypatch.delenv(name)
    url = host(Api("next_url", items(3), before=lambda _, request: seen.append(request)))
    project.call("add-source", f"{url}/items?api_key={vault.add('key', 'hunter2')}").ok()
    assert seen[0].params["api_key"] == "hunter2" and vault.reference("key") in path.read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["sqlite:///absent.db"], ["failed its test", "no file"]),
        (["sqlite:///a.db", "--name", "old_job"], ["already has the name", "--name"]),
        (["sqlite:///left.db"], ["TAP_LEFT_PASSWORD is already set in .env"]),
        (["sqlite:///old-job-auth.db"], ["tap-old-job and", "both take TAP_OLD_JOB_AUTH_PASSWORD", "--name"]),
        (["sqlite:///items.db"], ["has a table items", "--name"]),
        (["sqlite:///a.db", "--name", "../a"], ["--name"]),
        (["sqlite:///a.db", "--schedule", "0 0 31 2 *"], ["five fields"]),
        (["sqlite:///a.db", "--set", "hush"], ["SETTING=VALUE"]),
        (["sqlite:///a.db", "--ask", "password"], ["No password was given"]),
        (["mysql://u:a", "hush@127.0.0.1/a"], ["single quotes"]),
    ],
)
def test_a_refused_source_changes_nothing(project, arguments, words):
    project.add_api("old-job", "http://127.0.0.1:1")
    (project.folder / ".env").write_text("TAP_LEFT_PASSWORD=hush\n")
    (project.lakehouse.path / "Tables/items/_delta_log").mkdir(parents=True)
    before = files(project)
    assert "hush" not in project.call("add-source", *arguments).refused(*words).log
    assert files(project) == before
