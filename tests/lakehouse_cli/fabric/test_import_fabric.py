import json
import string
import zipfile
from urllib.parse import urlencode

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_cli.fabric.secrets import Secrets
from lakehouse_cli.project.variables import for_meltano
from lakehouse_kit.config.settings import parse_settings
from tap_rest_paginated.settings import TapSettings
from tests.lakehouse_cli.fabric import pipelines as p
from tests.lakehouse_cli.fabric.imports import SECRET, configs, convert, refusal


def test_table_actions_and_files():
    source, dated = p.rest_source("items"), "@concat('day_', formatDateTime(utcnow(), 'yyyy-MM-dd'), '.csv')"
    sinks = [
        p.table_sink("a", "Append", partitionOption="PartitionByKey", partitionNameList=["day"]),
        p.table_sink("b c", "OverwriteSchema"),
        p.table_sink("d", "Upsert", keyColumns=["id"]),
        p.table_sink("e", "Upsert", upsertSettings={"keys": ["id", "day"]}),
        p.file_sink("DelimitedText", "exports/", p.expression(dated), columnDelimiter=";"),
        p.file_sink("Json", None, "pokemon.json"),
        p.file_sink("Parquet", "@{pipeline().RunId}", None),
    ]
    result = convert(p.pipeline(*(p.copy(f"c{at}", source, sink) for at, sink in enumerate(sinks))))
    assert [next(iter(config["streams"].values())) for config in configs(result, "loaders")] == [
        {"table": "a", "load_method": "append-only", "partition_by": ["day"]},
        {"table": "b_c", "load_method": "overwrite"},
        {"table": "d", "load_method": "upsert", "key_properties": ["id"]},
        {"table": "e", "load_method": "upsert", "key_properties": ["id", "day"]},
        {"file": "Files/exports/day_{date}.csv"},
        {"file": "Files/pokemon.jsonl"},
        {"file": "Files/{run_id}/c6.parquet"},
    ]
    assert all(any(word in note for note in result["notes"]) for word in ("b_c", "commas", "pokemon.jsonl", "appends"))


def test_the_job_keeps_the_order_and_all_that_is_left_behind_is_listed():
    source, sink = p.rest_source("items"), p.table_sink("t")
    each = p.copy("Each", p.rest_source(p.expression("@item().path")), p.table_sink("raw_@{item().path}"))
    result = convert(
        p.pipeline(
            p.copy("Second", source | {"additionalColumns": [{"name": "at", "value": SECRET}]}, sink, after="First"),
            p.copy("First", p.rest_source("@{pipeline().parameters.what}?x=1"), sink),
            p.copy("On failure", source, sink, after="First", condition="Failed"),
            p.copy("Off", source, sink) | {"state": "Inactive"},
            p.copy("From Snowflake", {"type": "SnowflakeSource"}, sink),
            p.copy("To blob", source, {"type": "BlobSink"}),
            p.copy("Since", p.rest_source(p.expression(f"@concat('a?key={SECRET}&t=', utcnow())")), sink),
            p.activity("Clean up", "TridentNotebook"),
            p.activity("Maybe", "IfCondition", ifTrueActivities=[p.copy("Inner", source, sink)]),
            p.activity(
                "Loop", "ForEach", after="Second", items=p.expression("@pipeline().parameters.all"), activities=[each]
            ),
            what="orders",
            all=[{"path": "x"}, {"path": "y"}],
        )
    )
    [job] = result["config"]["jobs"]
    assert job["tasks"] == [f"tap-{name} target-{name}" for name in ("first", "second", "each")]
    assert [stream["path"] for stream in configs(result, "extractors")[-1]["streams"]] == ["x", "y"]
    assert configs(result, "extractors")[0]["streams"][0]["path"] == "orders?x=1"
    expected = {
        "Second": "additionalColumns",
        "First": "parameter what",
        "On failure": "Left out",
        "Off": "deactivated",
        "From Snowflake": "SnowflakeSource",
        "To blob": "BlobSink",
        "Since": "relativeUrl is an expression",
        "Clean up": "TridentNotebook",
        "Inner": "IfCondition",
    }
    for name, words in expected.items():
        assert any(f"/ {name}: " in note and words in note for note in result["notes"]), name


def test_a_factorys_connections_come_over_without_their_secrets():
    secret = {"type": "SecureString", "value": SECRET}
    service = {"url": "[parameters('url')]", "authenticationType": "Basic", "userName": "ann", "password": secret}
    body = json.dumps({"login": {"password": SECRET}, "size": 5})
    source = {"type": "RestSource", "requestMethod": "POST", "requestBody": body, "requestInterval": "00.00:00:00.500"}
    resource = p.dataset("RestResource", relativeUrl=p.expression("@dataset().what"))
    result = convert(p.factory(source, resource, service | {"authHeaders": {"x-key": secret}}))
    [config] = configs(result, "extractors")
    assert (config["base_url"], config["requests_per_second"]) == ("https://api.example.com/v1", 2)
    assert config["auth"] == {"type": "basic", "username": "ann"}
    assert config["headers"] == {"x-key": "${TAP_ITEMS_SECRET_X_KEY}"}
    [stream] = config["streams"]
    assert (stream["path"], stream["method"]) == ("items", "POST")
    assert json.loads(stream["body"]) == {"login": {"password": "${TAP_ITEMS_SECRET_PASSWORD}"}, "size": 5}
    assert "TAP_ITEMS_AUTH_PASSWORD" in result["variables"]

    service = {"connectionString": f"Host=db;Port=5433;Database=shop;UID=ann;Password={SECRET}", "sslMode": 5}
    result = convert(p.factory({"type": "PostgreSqlV2Source"}, p.dataset("PostgreSqlV2Table", table="t"), service))
    [config] = configs(result, "extractors")
    wanted = {"host": "db", "port": 5433, "database": "shop", "user": "ann", "ssl_mode": "verify-full"}
    assert config.items() >= wanted.items() and list(result["variables"]) == ["TAP_ITEMS_PASSWORD"]


NAMES = st.sampled_from(["api_key", "apiKey", "access_token", "client_secret", "Password", "sig", "key", "X-Auth"])
FORMS = {
    "url": lambda secrets, name, value: secrets.url(f"https://u:{value}@h/a?" + urlencode({"n": 7, name: value})),
    "form": lambda secrets, name, value: secrets.body(urlencode({name: value, "n": 7})),
    "json": lambda secrets, name, value: secrets.body(json.dumps({"n": 7, "a": [{name: value}]})),
    "graphql": lambda secrets, name, value: secrets.body(json.dumps({"query": f'{{ a({name}: "{value}", n: 7) }}'})),
    "xml": lambda secrets, name, value: secrets.body(f"<n>7</n><{name}>{value}</{name}>"),
    "sql": lambda secrets, name, value: secrets.query(f"SELECT 7 FROM dblink('host=h {name}={value}', 'x')"),
    "where": lambda secrets, name, value: secrets.query(f"SELECT 7 FROM t WHERE t.\"{name}\" = '{value}'"),
    "header": lambda secrets, name, value: secrets.header(f"Content-{name}", value * 2) + "7",
    "rule": lambda secrets, name, value: secrets.rule(f"QueryParameters.{name}", value) + "7",
}


@given(st.sampled_from(sorted(FORMS)), NAMES, st.text(string.ascii_letters + string.digits + "-_./+=", max_size=30))
def test_a_named_secret_leaves_a_variable_wherever_it_is_written(form, name, rest):
    secrets = Secrets("tap-a")
    clean = for_meltano(FORMS[form](secrets, name, SECRET + rest))
    [variable] = secrets.variables
    assert SECRET not in clean and "7" in clean and f"${{{variable}}}" in clean


def test_a_long_key_is_left_out_under_any_name_but_ids_and_paging_stay():
    key, kept = "9f8e7d6c5b4a39281706f5e4", "users/0b1c2d3e-4f50-6172-8394-a5b6c7d8e9f0?pageToken={token}&sort_key=name"
    assert key not in Secrets("tap-a").url(f"v6/{key}/latest?k={key}")
    assert Secrets("tap-a").url(kept) == kept


def test_a_querys_columns_and_a_rules_paths_are_no_secrets():
    secrets, query = Secrets("tap-a"), "SELECT 1 FROM a JOIN b ON a.session_id = b.session_id WHERE token_count>5"
    assert secrets.query(query) == query
    for rule in ("$.next_token", "Headers.x-token", "RANGE:0::10"):
        assert secrets.rule("QueryParameters.token", rule) == rule


@pytest.mark.parametrize("kind", ["AadServicePrincipal", "OAuth2ClientCredential"])
def test_a_sign_in_by_client_secret_becomes_settings_that_the_tap_takes(kind):
    secret = {"type": "SecureString", "value": SECRET}
    service = {"url": "https://api.example.com", "authenticationType": kind}
    service |= {
        "tenant": "shop",
        "servicePrincipalId": "app",
        "aadResourceId": "api://a",
        "servicePrincipalKey": secret,
    }
    service |= {"tokenEndpoint": "https://id.example.com/t", "clientId": "app", "clientSecret": secret}
    service |= {"resource": "api://a", "scope": "read"}
    result = convert(p.factory({"type": "RestSource"}, p.dataset("RestResource", relativeUrl="items"), service))
    [config] = configs(result, "extractors")
    assert list(result["variables"]) == ["TAP_ITEMS_AUTH_CLIENT_SECRET"]
    config["auth"]["client_secret"] = "from-the-variable"
    auth = parse_settings(TapSettings, config).auth
    if kind == "AadServicePrincipal":
        assert (auth.client_id, auth.tenant_id, auth.resource) == ("app", "shop", "api://a")
    else:
        assert (auth.client_id, auth.token_url, auth.scope) == ("app", "https://id.example.com/t", "read")
        assert auth.token_params == {"resource": "api://a"}


def test_an_export_is_read_as_it_is_saved_or_refused_in_one_line(project):
    text = json.dumps(p.pipeline(p.copy("Få\nx", p.rest_source("é"), p.table_sink("t"))), ensure_ascii=False, indent=1)
    with zipfile.ZipFile(project.folder / "a.zip", "w") as archive:
        archive.writestr("a/a.json", text)
        archive.writestr("a/manifest.json", '{"name": "a"}')
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (project.folder / f"{encoding}.json").write_text(text, encoding, newline="\r\n")
    names = ("a.zip", "utf-8.json", "utf-8-sig.json", "utf-16.json")
    [config] = {project.call("import-fabric", name).ok().text for name in names}
    assert yaml.safe_load(config)["plugins"]["extractors"][0]["config"]["streams"][0]["path"] == "é"

    bad = {"not JSON": text[:-9], "no pipeline": "[1]", "too deeply": "[" * 99999, "20 MB": " " * (21 << 20)}
    bad["Nothing was imported"] = json.dumps(p.pipeline(p.activity("Wait", "Wait")))
    for words, content in bad.items():
        (project.folder / "bad.json").write_text(content)
        project.call("import-fabric", "bad.json").refused(words)
    project.call("import-fabric", "absent.json").refused("absent.json")


def test_a_workspaces_folder_gives_each_item_its_name_and_a_broken_file_one_line(project):
    library = {"libraryVariables": {"what": {"type": "String", "libraryName": "Env", "variableName": "Path"}}}
    source = p.rest_source(p.expression("@pipeline().libraryVariables.what"))
    files = {
        "Shop.DataPipeline/pipeline-content.json": {
            "properties": {"activities": [p.copy("A", source, p.table_sink("a"))]} | library
        },
        "Shop.CopyJob/copyjob-content.json": p.copy_job("AzureSql", p.job_table("dbo", "b")),
        "Sales.Eventstream/eventstream.json": p.eventstream(),
        "Env.VariableLibrary/variables.json": {"variables": [{"name": "Path", "value": "orders"}]},
    }
    texts = {name: json.dumps(content) for name, content in files.items()}
    for name, text in (texts | {"Old.DataPipeline/pipeline-content.json": "{", "A.Report/report.json": "?"}).items():
        (project.folder / "workspace" / name).parent.mkdir(parents=True)
        (project.folder / "workspace" / name).write_text(text)
    result = project.call("import-fabric", "workspace", "--json").ok().json
    assert [job["name"] for job in result["config"]["jobs"]] == ["shop", "shop-2", "sales"]
    assert configs(result, "extractors")[1]["streams"][0]["path"] == "orders"
    [broken] = [note for note in result["notes"] if "not JSON" in note]
    assert "Old.DataPipeline" in broken


def test_a_rest_copy_says_how_its_output_differs_and_takes_the_editors_spellings():
    rules = {"AbsoluteUrl": p.expression("@string('$.next')"), "EndCondition:$.['@odata.done']": "Exist"}
    nested = [{"source": {"path": "['a']"}, "sink": {"path": "$['b']['c']"}}, p.mapping("$['at']", "at", "path")]
    added = p.rest_source("a", additionalColumns=[{"name": "at", "value": p.expression("@utcnow()")}])
    result = convert(
        p.pipeline(
            p.copy("Raw", p.rest_source("a", paginationRules=rules), p.file_sink("Json", "raw", "a.json")),
            p.copy("Bare", p.rest_source("a", paginationRules={"AbsoluteUrl": "$.$.next"}), p.table_sink("a")),
            p.copy("Nested", added, p.file_sink("Json", "raw", "b.json"), translator={"mappings": nested}),
            p.copy("Wrong", p.rest_source("a", paginationRules={"Body.page": "$.next"}), p.table_sink("b")),
        )
    )
    raw, bare, mapped = (config["streams"][0] for config in configs(result, "extractors"))
    assert raw["pagination_rules"]["AbsoluteUrl"] == bare["pagination_rules"]["AbsoluteUrl"] == "$.next"
    assert mapped["column_mappings"] == nested[:1]
    notes = {"Raw": "raw_uri", "Bare": "no mapping", "Nested": "a__b", "Wrong": "no such rule"}
    assert all(any(f"/ {name}: " in one and words in one for one in result["notes"]) for name, words in notes.items())


def test_copies_into_one_table_may_share_it_unless_it_was_in_two_lakehouses():
    def sink(table, lakehouse):
        made = p.table_sink(table, "Append")
        made["datasetSettings"]["linkedService"] = {"properties": {"typeProperties": {"artifactId": lakehouse}}}
        return made

    sinks = [sink("same", "bronze"), sink("same", "bronze"), sink("other", "bronze"), sink("other", "silver")]
    result = convert(p.pipeline(*(p.copy(f"c{at}", p.rest_source(f"{at}"), one) for at, one in enumerate(sinks))))
    streams = [stream for one in configs(result, "loaders") for stream in one["streams"].values()]
    assert [one.get("allow_new_source") for one in streams] == [True, True, None, None]
    assert [one["table"] for one in streams] == ["same", "same", "other", "other_2"]
    assert "other: Another table has that name here, so it is other_2 for target-c3." in result["notes"]


def test_a_copy_job_keeps_its_request_and_pagination_rules():
    def imported(**request):
        table = p.job_table(None, "t")
        table["properties"]["source"] = {"datasetSettings": {"relativeUrl": "a"}, "protocolSettings": request}
        job = p.copy_job("Rest", table)
        common = {"protocolSettings": {"requestMethod": "POST", "requestTimeout": "00:00:07"}}
        job["properties"]["source"] |= {"type": "RestResource", "additionalSettings": common}
        return convert(job)

    rules = {"AbsoluteUrl": "$.next"}
    [config] = configs(imported(requestBody="{}", paginationRules=rules))
    assert config["streams"] == [{"name": "t", "path": "a", "method": "POST", "body": "{}", "pagination_rules": rules}]
    assert config["timeout_seconds"] == 7
    assert "may choose rows" in refusal(imported(paginationSettings=rules))
