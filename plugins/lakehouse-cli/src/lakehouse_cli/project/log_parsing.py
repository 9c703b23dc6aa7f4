"""Parses a plugin's log: singer-sdk's structured records, or plain lines. All text comes out redacted."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from lakehouse_cli.project.settings import map_strings
from lakehouse_kit.errors import excerpt, one_line

TIMED_OUT = "The source did not answer in time. Check that it can be reached, or raise --timeout."
_SDK_PREFIX = re.compile(r"\d{4}-\d\d-\d\d [\d:,.]+ \| (\w+) *\| [^|]*\| ")
_SINGER_METRIC = re.compile(r"\bMETRIC: (\{.*\})")


class ErrorFields(msgspec.Struct, frozen=True, kw_only=True):
    stream: str | None = None
    cause: str
    remedy: str = ""
    sql: str = ""
    kind: str | None = None


class Metric(msgspec.Struct, frozen=True):
    metric: str
    value: float
    tags: dict[str, Any] = {}


class LogLine(msgspec.Struct, frozen=True):
    """One line of a plugin's log, with the structured fields that the command uses."""

    level: str
    text: str
    error: ErrorFields | None = None
    metric_info: Metric | None = None
    progress: str | None = None  # the kit's readable form of a counter

    @property
    def is_error(self) -> bool:
        return self.level in ("error", "critical")


def parse_record(level: str, text: str, fields: dict[str, Any]) -> LogLine:
    """Return one log record as a line. Text that ends in SQL is never cut, since half a statement may still run."""
    if prefix := _SDK_PREFIX.match(text):
        level, text = prefix[1].lower(), text[prefix.end() :]
    line = LogLine(level, one_line(text) if text.rstrip().endswith(";") else excerpt(text, 2000))
    with suppress(msgspec.DecodeError):  # another tap may use these names for something else
        if metric := _SINGER_METRIC.search(text):
            return replace(line, metric_info=msgspec.json.decode(metric[1], type=Metric))
        error = map_strings(fields.get("error"), one_line)  # the project knows secrets that the plugin does not
        return msgspec.convert(fields | {"level": level, "text": line.text, "error": error}, LogLine)
    return line


def errors_in(log: str, *, or_last_line: bool = True) -> list[str]:
    """Return the errors in a plugin's standard error, or else its last line. A last warning always counts."""
    lines = [line for line in map(_parse_line, log.split("\n")) if line.text and not line.metric_info]
    errors = list(dict.fromkeys(line.text for line in lines if line.is_error))
    return errors or [line.text for line in lines[-1:] if or_last_line or line.level == "warning"]


def metrics_in(log: str) -> list[Metric]:
    return [line.metric_info for line in map(_parse_line, log.split("\n")) if line.metric_info]


def discovery_error(message: str) -> str:
    """Return the tap's own errors from Meltano's message, in which its log follows the first line."""
    return " ".join(errors_in(message.partition("\n")[2].strip() or message)[:4])


def discovery_error_kind(message: str) -> str | None:
    """Return the `ErrorKind` in the tap's log, if that is structured."""
    errors = (line.error for line in map(_parse_line, message.split("\n")))
    return next((error.kind for error in errors if error and error.kind), None)


def _parse_line(text: str) -> LogLine:
    try:
        record = msgspec.json.decode(text)
        return parse_record(record["level"], str(record["message"]), record | record["extra"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return parse_record("", text, {})
