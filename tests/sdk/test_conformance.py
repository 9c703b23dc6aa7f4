"""Each check passes on a tap that is right, and fails on one that is broken in that way."""

import html
import json
import sys
from pathlib import Path
from unittest import SkipTest
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lakehouse_kit import ConnectorError
from lakehouse_kit.conformance import CHECKS, Suite, program
from lakehouse_kit.conformance.resuming import spread
from lakehouse_kit.conformance.secrets import Secrets
from tests.support.apis import scripted
from tests.support.programs import BIN, json_file, run

TAP = [sys.executable, "-S", Path(__file__).with_name("broken_tap.py")]
PASSWORD = "s3cr3t/p@ss word"


def finding(check, fault, **options):
    with Suite(TAP, {"fault": fault, "password": PASSWORD}, **options) as suite:
        return suite.check(check)


def check_tap(folder, config, *options):
    command = [BIN / "lakehouse", "check-tap", "--config", json_file(folder, config), *options, "--", *TAP]
    return run(command, env={"TMPDIR": str(folder)})


@pytest.mark.parametrize(
    ("check", "fault", "words"),
    [
        ("discovery", "twin streams", "Two streams have the id 'orders'"),
        ("run", "crashes", "exited with 1: ERROR *** was refused"),
        ("run", "no rows", "sent no row"),
        ("order", "late schema", "before the stream's first SCHEMA"),
        ("order", "logs to stdout", "Line 1 is not a Singer message"),
        ("order", "half a line", "no line end"),
        ("order", "activates another version", "activates a version that the row before it does not have"),
        ("schema", "wrong type", "the field 'note' breaks type: string"),
        ("schema", "wrong date", "the field 'day' breaks format: date"),
        ("schema", "undeclared field", "lacks the field 'extra'"),
        ("schema", "null key", "the key 'id' is null"),
        ("schema", "bad schema", "not JSON Schema at $.type"),
        ("schema", "circular schema", "leads back to itself"),
        ("selection", "sends every stream", "'orders' was deselected, and still sent rows"),
        ("selection", "sends every field", "deselected fields: day, note"),
        ("resume", "early bookmark", "line 3 loses 5 row(s)"),
        ("resume", "skips ties", "line 5 loses 1 row(s)"),
        ("resume", "resumes a snapshot", "Stream 'notes'"),
        ("resume", "keyless twins", "Stream 'notes'"),
        ("resume", "refuses its state", "no such bookmark"),
        ("resume", "loses an update", "Stream 'orders'"),
        ("resume", "snapshot of the changes", "Stream 'notes'"),
        ("resume", "version of the changes", "Stream 'notes'"),
        ("sigterm", "bookmark ahead on SIGTERM", "the last STATE after SIGTERM loses"),
        ("sigterm", "exits with 0", "exited with 0, having sent"),
        ("sigterm", "closes as complete", "closed as complete"),
        ("sigterm", "activates on SIGTERM", "its version is activated with"),
        ("receipts", "miscounts", "counts 7 rows, but 6 were sent"),
        ("receipts", "short snapshot", "the source counts 7"),
        ("receipts", "never closes", "never closed"),
        ("receipts", "opens late", "the first STATE must open it"),
        ("receipts", "keeps old receipts", "never opened in this run"),
        ("secrets", "secret in the log", "password shows in the log of the first run"),
        ("secrets", "secret in a header", "password shows in the log"),
        ("secrets", "secret in a row", "password shows in the output"),
        ("secrets", "secret at debug level", "the log of a run at debug level"),
        ("secrets", "secret in an error", "the log of a run with wrong credentials"),
        ("secrets", "hides a refusal", "sends no row and exits with 0"),
    ],
)
def test_check_fails_on_a_tap_broken_in_that_way(check, fault, words):
    found = finding(check, fault)
    assert found.result == "failed", found
    assert words in found.details[0]
    assert PASSWORD[1:] not in str(found)


def test_taps_that_do_not_end_are_killed(monkeypatch):
    assert "did not end in 0.3 s" in finding("run", "never ends", timeout=0.3).details[0]
    monkeypatch.setattr(program, "GRACE_SECONDS", 0.2)
    assert "still running" in finding("sigterm", "hangs on SIGTERM").details[0]


def test_output_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(program, "MAX_OUTPUT_BYTES", 1000)
    assert "which is the limit" in finding("run", None).details[0]


def test_what_is_allowed_or_cannot_be_proved_is_no_failure():
    assert finding("sigterm", "finishes first").details == ["Exit code 0, after 12 of 12 rows."]
    assert finding("selection", "looks in the schema").result == "ok"
    assert [finding(*case).result for case in (("resume", "unsteady"), ("order", "crashes"))] == ["skipped"] * 2
    with Suite(TAP, {"fault": "no receipts"}) as suite, pytest.raises(SkipTest, match="verified = false"):
        suite.require("receipts")
    with Suite(TAP, {"fault": "miscounts"}) as suite, pytest.raises(AssertionError, match="counts 7 rows"):
        suite.require("receipts")


def test_a_remote_ref_is_not_fetched(host):
    api = scripted({"type": "string"})
    with Suite(TAP, {"fault": "remote schema", "url": host(api)}) as suite:
        assert "is not within the schema" in suite.check("schema").details[0]
    assert not api.requests


def test_a_change_log_is_read_only_on_request():
    config = {"default_replication_method": "LOG_BASED"}
    with Suite(TAP, config) as suite, pytest.raises(ConnectorError, match="--allow-change-log"):
        suite.check("run")
    with Suite(TAP, config, allow_change_log=True) as suite:
        assert suite.check("run").result == "ok"


def test_command_passes_a_right_tap_and_leaves_no_files(tmp_path):
    report = json.loads(check_tap(tmp_path, {"password": PASSWORD}, "--json").ok().out)
    assert [(one["check"], one["result"]) for one in report["checks"]] == [(name, "ok") for name in CHECKS]
    assert len(list(tmp_path.iterdir())) == 1


def test_command_fails_a_broken_tap_in_that_check_alone(tmp_path):
    result = check_tap(tmp_path, {"fault": "skips ties", "password": PASSWORD}, "--skip", "sigterm")
    lines = [line.split() for line in result.out.decode().splitlines()]
    assert (result.code, lines[-1]) == (1, ["1", "check", "failed."])
    assert [words[0] for words in lines if words[1:2] == ["failed"]] == ["resume"]


def test_bad_input_gets_one_line(tmp_path):
    with Suite(tmp_path / "absent", {}) as suite, pytest.raises(ConnectorError, match="Cannot start"):
        suite.check("run")
    with pytest.raises(ConnectorError, match="not a Singer catalog"):
        Suite(TAP, {}, catalog={"streams": [{}]})
    result = check_tap(tmp_path, {"pin": "123456"}, "--secret", "pn")
    assert (result.code, result.log) == (1, "Error: The config has no text at 'pn'. Did you mean 'pin'?\n")


def test_wrong_credentials_go_to_the_same_address():
    config = {
        "url": "postgresql://me:p%40ssword@127.0.0.1/db",
        "connection_string": "Endpoint=sb://127.0.0.1/;SharedAccessKeyName=reader;SharedAccessKey=abcdefgh=",
        "host": "localhost",
        "headers": {"Authorization": "Bearer t0ken-t0ken", "Accept": "application/json"},
        "twin": {"user": "postgres", "password": "postgres"},
        "dsn": "host=samesame password=samesame",
    }
    secrets = Secrets(config, ["host", "connection_string"])
    assert secrets.mistyped() == config | {
        "url": "postgresql://me:x%40ssword@127.0.0.1/db",
        "connection_string": "Endpoint=sb://127.0.0.1/;SharedAccessKeyName=reader;SharedAccessKey=xbcdefgh=",
        "headers": {"Authorization": "Bearer x0ken-t0ken", "Accept": "application/json"},
    }
    assert secrets.found_in(["p@ssword at localhost as postgres, reader, application/json"]) == {"url", "host"}
    assert secrets.unsearchable == ["dsn", "twin.password"]


def test_secrets_are_known_in_lists_groups_and_numbers_and_none_is_left_in_a_report():
    hidden = {"auth_tokens": ["in-a-list"], "login": {"a": "in-a-group"}, "db_pass": 12345678, "pwd": "ab1"}
    hidden |= {"url": "https://as-the-user@127.0.0.1/", "store": {"account_key": "a-named-one", "region": "its-place"}}
    secrets = Secrets(hidden | {"keys": ["customer_id"]}, ["login", "store"])
    assert secrets.settings == ["auth_tokens.0", "db_pass", "login.a", "store.account_key", "url"]
    assert secrets.redacted(str(hidden)).count("***") == 6


@settings(max_examples=50)
@given(st.text("aZ09é😀'\"\\/<&%+=", min_size=8), st.text(), st.text())
def test_a_secret_is_found_and_masked_wherever_it_stands(secret, before, after):
    secrets = Secrets({"pin": secret}, ["pin"])
    for spell in (json.dumps, html.escape, quote):
        assert secrets.found_in([spell(before + secret + after)]) == {"pin"}
    assert secrets.found_in([repr({"pin": secret})]) == {"pin"}
    assert secret not in secrets.redacted(before + secret + after)


@given(st.integers(0, 200), st.integers(2, 50))
def test_resumes_are_spread_from_the_first_state_to_the_last(count, most):
    states = list(range(count))
    chosen = spread(states, most)
    assert (len(set(chosen)), chosen[:1], chosen[-1:]) == (min(count, most), states[:1], states[-1:])
