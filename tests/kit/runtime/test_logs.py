"""What a connector logs: metrics, and errors as data, read with Meltano's own parser."""

import json
import logging
import sys

import pytest
from meltano.core.logging.parsers import SingerSDKLogParser
from singer_sdk.logging import StructuredFormatter

from lakehouse_kit import ConnectorError, add_secret
from lakehouse_kit.errors import RelayedError, report
from lakehouse_kit.runtime import metrics
from tests.support.programs import json_file, run

TAP = """
import logging
from lakehouse_kit import ConnectorError, LakehouseStream, LakehouseTap, Secret, Settings

class TapSettings(Settings, frozen=True, kw_only=True):
    password: Secret

class Items(LakehouseStream):
    name = "items"

    def get_blocks(self):
        password = self.tap.settings.password
        self.tap.logger.warning("Set the env var SHOP_REGION.")
        logging.getLogger("library").info("Signing in.", extra={"request": {"passwords": [password]}})
        logging.getLogger("own").info("Signed in.", extra={"users": {password: "me"}, "password": password})
        yield [{"id": 1}]
        raise ConnectorError(f"{password} was refused.", "Correct it.", sql=f"ALTER ROLE x PASSWORD '{password}';")

class Tap(LakehouseTap[TapSettings]):
    name, settings_class = "tap-shop", TapSettings

    def discover_streams(self):
        return [Items(self)]

Tap.cli()
"""
STRUCTURED = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": "singer_sdk.logging.StructuredFormatter"}},
    "handlers": {name: {"class": "logging.StreamHandler", "formatter": "json"} for name in ("console", "own")},
    "loggers": {"own": {"handlers": ["own"], "propagate": False}},
    "root": {"level": "INFO", "handlers": ["console"]},
}


def run_tap(folder, **env):
    return run([sys.executable, "-c", TAP, "--config", json_file(folder, {"password": "hunter2-secret"})], env=env)


def as_meltano_reads(caplog):
    return [SingerSDKLogParser().parse(StructuredFormatter().format(record)) for record in caplog.records]


def test_a_plain_log_has_one_error_line_and_loses_only_the_sdks_line_about_the_environment(tmp_path):
    result = run_tap(tmp_path).failed("Stream 'items': *** was refused. Correct it. ALTER ROLE")
    assert [line.rpartition("| ")[2] for line in result.log.splitlines() if "env var" in line] == [
        "Set the env var SHOP_REGION."
    ]


def test_a_structured_log_has_the_errors_fields_and_no_secret(tmp_path):
    result = run_tap(tmp_path, SINGER_SDK_LOG_CONFIG=str(json_file(tmp_path, STRUCTURED)))
    records = list(map(SingerSDKLogParser().parse, result.log.splitlines()))
    [error] = [record.extra["error"] for record in records if record.level == logging.ERROR]
    sql = "ALTER ROLE x PASSWORD '***';"
    assert error == {"stream": "items", "cause": "*** was refused.", "remedy": "Correct it.", "sql": sql, "kind": None}
    assert [record.extra["request"] for record in records if "request" in record.extra] == [{"passwords": ["***"]}]
    assert [record.extra["users"] for record in records if "users" in record.extra] == [{"***": "me"}]
    assert "hunter2" not in result.log


@pytest.mark.parametrize(
    ("error", "stream", "line"),
    [
        (ConnectorError("it broke.", "Retry."), "a", "Stream 'a': it broke. Retry."),
        (ConnectorError("it broke.", stream="child"), "a", "Stream 'child': it broke."),
        (ConnectorError("it broke."), "public-*", "it broke."),
        (ConnectorError("Stream ended early."), "a", "Stream 'a': Stream ended early."),
        (RelayedError("Stream 'a': it broke."), "a", "Stream 'a': it broke."),
        (OSError("no\nroute for swordfish-9"), "a", "Stream 'a': OSError: no route for ***"),
    ],
)
def test_the_fields_say_what_the_line_says(caplog, error, stream, line):
    add_secret("swordfish-9")
    assert report(logging.getLogger("tap"), error, stream) == line
    [record] = as_meltano_reads(caplog)
    assert str(ConnectorError(**record.extra["error"])) == record.message == line


def test_counters_add_up_to_the_rows_and_the_timer_has_the_status(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    stream = metrics.StreamMetrics("items", logging.getLogger("tap"))
    stream.add(400, 4_000)
    assert not caplog.records
    monkeypatch.setattr(metrics, "INTERVAL_SECONDS", 0)
    stream.add(600, 4_000)
    monkeypatch.undo()
    stream.add(5, 4_000)
    stream.close(succeeded=False)
    first, line, last, timer = as_meltano_reads(caplog)
    counters = [record.extra["metric_info"] for record in (first, last)]
    assert [(one["metric"], one["value"], one["tags"]["total"]) for one in counters] == [
        ("record_count", 1_000, 4_000),
        ("record_count", 5, 4_000),
    ]
    assert line.message.startswith("Stream 'items': 1,000 of 4,000 rows (25%)")
    plain = json.loads(caplog.records[-1].getMessage().removeprefix("METRIC: "))
    assert plain == timer.extra["metric_info"]
    assert (plain["type"], plain["metric"], plain["tags"]["status"]) == ("timer", "sync_duration", "failed")
