"""How a run's progress and errors are read from Meltano's log."""

import json
import logging

from hypothesis import given
from hypothesis import strategies as st
from meltano.core.logging.parsers import SingerSDKLogParser
from singer_sdk.logging import StructuredFormatter

from lakehouse_cli.jobs.run_log import RunLog
from lakehouse_cli.project.log_parsing import ErrorFields
from lakehouse_kit import ConnectorError, add_secret
from lakehouse_kit.errors import report
from lakehouse_kit.runtime import metrics

LOGGER = logging.getLogger("tap")


def event(text, level="info", **fields):
    return json.dumps({"stdio": "stderr", "level": level, "event": text} | fields).encode()


def forwarded(caplog, **fields):
    """The captured records, as Meltano logs them for a plugin with structured-logging."""
    records = [SingerSDKLogParser().parse(StructuredFormatter().format(record)) for record in caplog.records]
    caplog.clear()
    return [event(one.message, logging.getLevelName(one.level).lower(), **one.extra, **fields) for one in records]


def shown(log, events):
    return [line.text for line in map(log.add, events) if line]


def test_the_kits_counters_give_the_fraction_and_one_line_each_and_the_targets_give_none(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(metrics, "INTERVAL_SECONDS", 0)
    stream, log = metrics.StreamMetrics("a", LOGGER), RunLog()
    stream.add(400, 4_000)
    stream.add(600, 4_000)
    _, line = shown(log, forwarded(caplog))
    assert line.startswith("Stream 'a': 1,000 of 4,000 rows (25%)") and (log.message, log.fraction) == (line, 0.25)
    stream.add(2_000, 4_000)
    assert shown(log, forwarded(caplog, consumer=True)) == [] and log.fraction == 0.25


def test_a_plain_singer_metric_counts_too():
    counter = event('INFO METRIC: {"type": "counter", "metric": "record_count", "value": 700, "tags": {}}')
    assert shown(RunLog(), [counter, counter]) == ["700 rows read.", "1,400 rows read."]


def test_an_error_keeps_its_fields_and_its_whole_sql_though_the_targets_repeat_comes_first(caplog):
    sql, log = "GRANT SELECT ON a TO b; " * 200 + "COMMIT;", RunLog()
    error = ConnectorError("it may not be read.", "Run this:", stream="a", sql=sql)
    report(LOGGER, error)
    assert shown(log, [event(str(error), "error", consumer=True), *forwarded(caplog)]) == [str(error)]
    assert list(log.errors.values()) == [ErrorFields(stream="a", cause=error.cause, remedy="Run this:", sql=sql)]
    assert log.failure(1) == str(error)


def test_a_secret_that_only_the_project_knows_is_in_no_field_of_an_error():
    add_secret("only-in-dotenv")
    log, fields = RunLog(), dict.fromkeys(ErrorFields.__struct_fields__, "only-in-dotenv")
    log.add(event("It failed.", "error", error=fields))
    assert list(log.errors.values()) == [ErrorFields(**dict.fromkeys(fields, "***"))]


def test_a_failed_discovery_gives_the_taps_line_and_not_meltanos():
    failure = "Cannot start plugin: command returned 1 with stderr:\n INFO starting\nno route to the shop\n"
    log = RunLog()
    log.add(json.dumps({"block_type": "ExtractLoadBlocks", "success": False, "err": failure}).encode())
    assert log.failure(1) == "Discovery failed: no route to the shop."


ODD = st.sampled_from([None, -1, 0, 7, 1e300, "text", [], {}])
TAGS = ODD | st.fixed_dictionaries({"stream": ODD, "total": ODD})
VALUES = ODD | st.fixed_dictionaries({"metric": st.just("record_count"), "value": ODD, "tags": TAGS})


@given(st.text(), st.dictionaries(st.sampled_from(["error", "metric_info", "progress"]), VALUES), st.binary())
def test_no_line_of_another_tap_ends_the_run(text, fields, raw):
    log = RunLog()
    shown(log, [raw, event(text, "error", **fields), event(f"METRIC: {json.dumps(fields.get('metric_info'))}")])
    assert "\n" not in log.failure(1) and (log.fraction is None or 0 <= log.fraction <= 1)
