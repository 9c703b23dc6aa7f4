"""The command with imported Fabric copies, and with an event hub."""

import json
import re
import signal
import time

from lakehouse_sandbox.hub import Hub, serve_hub
from lakehouse_sandbox.sales import send_sales
from lakehouse_sandbox.server import Reply
from tests.lakehouse_cli.fabric import pipelines as p
from tests.support.apis import items
from tests.support.database import PASSWORD
from tests.support.programs import finish, wait_for


def test_imported_copies_load_as_in_fabric_with_their_own_keys_and_no_other_extractors(project, host, database):
    rows, seen = items(25), []

    def api(request):
        seen.append(
            (
                request.method,
                json.loads(request.body),
                *map(request.headers.get, ("Content-Type", "X-Team", "Authorization")),
            )
        )
        start = int(request.params["offset"])
        return Reply({"shop": "north", "count": len(rows), "results": rows[start : start + 10]})

    source = p.rest_source(
        "search?offset={offset}",
        additionalHeaders={"X-Team": "hunter2"},
        requestMethod="POST",
        requestBody='{"a.b": "$ALL", "token": "hunter2"}',
        paginationRules={"AbsoluteUrl.{offset}": "RANGE:0::10", "EndCondition:$.results": "Empty"},
    )
    columns = [p.mapping("['id']", "ItemId", "path"), p.mapping("$['shop']", "Shop", "path")]
    columns.append(p.mapping("$['count']", "Of", "path", type="Decimal", precision=6, scale=1))
    translator = {"type": "TabularTranslator", "collectionReference": "$['results']", "mappings": columns}
    copy = p.copy(
        "Search", source, p.table_sink("found", "Upsert", "dbo", keyColumns=["ItemId"]), translator=translator
    )
    database.sql(
        """CREATE TABLE "Stock" (id int, "on hand" int, pin text);
        INSERT INTO "Stock" VALUES (1, 5, 'x'), (2, 0, 'y')"""
    )
    whole, query = p.postgres_source("public", "Stock"), p.postgres_source(query='SELECT * FROM "Stock" WHERE id = 2;')
    file = p.file_sink("DelimitedText", "out", "a.csv")
    some = p.copy("Some", whole, p.table_sink("some"), translator={"mappings": [p.mapping("id", "id")]})
    out = p.copy("Out", query, file, translator={"mappings": [p.mapping("on hand", "n")]})
    project.add_api("other", "http://127.0.0.1:1")
    (project.folder / "export.json").write_text(json.dumps(p.pipeline(copy, some, out)))
    made = project.call("import-fabric", "export.json", "--output", "fabric.yml").ok()
    assert "hunter2" not in (project.folder / "fabric.yml").read_text() + made.log
    project.call("import-fabric", "export.json", "--output", "fabric.yml").refused("new file")
    values = {"BASE_URL": host(api), "SECRET_TOKEN": "the-token", "SECRET_X_TEAM": "the-team"}
    assert set(re.findall(r"TAP_SEARCH_(\w+)", made.log)) == set(values)
    others = "TAP_REST_PAGINATED_AUTH_TYPE=bearer\nTAP_REST_PAGINATED_AUTH_TOKEN=not-for-this-api\n"
    (project.folder / ".env").write_text(
        "".join(f"TAP_SEARCH_{name}={value}\n" for name, value in values.items()) + others
    )
    project.more = {"include_paths": ["fabric.yml"]}
    project.save()
    given = {name: str(database.config[name]) for name in ("host", "port", "user", "database")} | {"password": PASSWORD}
    env = {f"TAP_{tap}_{name.upper()}": value for tap in ("SOME", "OUT") for name, value in given.items()}
    project.call("run", "nightly-load", **env).ok()
    assert project.lakehouse.rows("some") == [{"id": 1}, {"id": 2}]
    assert (project.lakehouse.path / "Files/out/a.csv").read_text() == '"n"\n0\n'
    found = [{"ItemId": row["id"], "Shop": "north", "Of": len(rows)} for row in rows]
    assert project.lakehouse.rows("dbo/found", "ItemId") == found
    assert project.lakehouse.types("dbo/found")["Of"] == "decimal(6,1)"
    assert seen[0] == ("POST", {"a.b": "$ALL", "token": "the-token"}, "application/json", "the-team", None)


def test_a_follower_is_previewed_watched_and_stopped_as_a_success(project):
    with serve_hub(Hub(partitions=2)) as hub:
        send_sales(hub.connection_string, 40)
        config = {"connection_string": hub.connection_string, "stream_name": "sales", "event_time_path": "$.sold_at"}
        project.loader["config"]["max_commit_interval"] = "0.2"
        project.add("sales", "tap-eventhub", config | {"follow": True})
        [stream] = project.call("preview", "tap-sales", "--json").ok().json["streams"]
        assert len(stream["rows"]) == 5 and stream["columns"]["_eh_event_time"] == "timestamp"

        follower = project.start("run", "sales", "--json")
        project.wait_for_load()
        wait_for(lambda: time.sleep(0.3) or project.status()["sales"]["rows"] == 40, "the rows")
        assert project.status()["sales"]["is_loading"]
        follower.send_signal(signal.SIGINT)
        assert json.loads(finish(follower).ok().out)["state"] == "succeeded"
    assert {row["execution_status"] for row in project.lakehouse.audit()} == {"Succeeded"}
    [sales] = project.status().values()
    assert (sales["state"], sales["rows"]) == ("ok", 40) and 0 < sales["lateness"]["median_seconds"] < 120
    project.call("reconcile", "sales").refused("events")
