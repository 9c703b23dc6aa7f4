"""Follows Meltano's JSON log, to tell how far a run is and why it failed."""

from collections import Counter
from typing import Any

import msgspec

from lakehouse_cli.project.log_parsing import (
    ErrorFields,
    LogLine,
    Metric,
    discovery_error,
    discovery_error_kind,
    parse_record,
)
from lakehouse_kit import ErrorKind, excerpt

_MAX_ERRORS = 3
_KILLED = (-9, -15)  # the exit codes after SIGKILL and SIGTERM


class RunLog(msgspec.Struct):
    """What the log has shown so far."""

    message: str = "Starting"
    fraction: float | None = None
    loads_done: int = 0
    #: A load has failed without an exit code of any plugin.
    failed_to_start: bool = False
    timed_out: bool = False
    #: The plugins' errors in the current load, by their text.
    errors: dict[str, ErrorFields] = {}
    _rows: Counter[str] = msgspec.field(default_factory=Counter)
    _reason: str | None = None
    _kind: str | None = None
    _failed_program: str = "meltano"
    _last_lines: dict[str, str] = {}  # of "meltano", and of each type of plugin

    def add(self, raw: bytes) -> LogLine | None:
        """Take in one line, and return what to show for it."""
        try:
            event = msgspec.json.decode(raw, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeDecodeError):  # a crash or a wrong option prints plain text
            event = {"level": "error", "event": raw.decode(errors="replace")}
        line = parse_record(str(event.get("level")), str(event.get("event", "")), event)
        if "stdio" in event:
            consumer = "mappers" if event.get("producer") else "loaders"
            return self._add_plugin_line(line, consumer if event.get("consumer") else "extractors")
        if "block_type" in event and "success" in event:
            self._end_block(event)
        elif line.is_error and "timeout_seconds" in event:
            self.timed_out, self._reason = True, "The run was stopped at its --timeout"
        elif line.is_error and line.text:
            self._last_lines["meltano"] = line.text
        elif "run_id" in event and not self._rows:
            self.message = "Reading the source"
        return None

    def _add_plugin_line(self, line: LogLine, program: str) -> LogLine | None:
        if metric := line.metric_info:
            is_progress = program == "extractors" and metric.metric == "record_count" and metric.value > 0
            return self._count(metric, line.progress) if is_progress else None
        if line.progress or not line.text:
            return None
        self._last_lines[program] = line.text
        is_repeat = line.text in self.errors  # the target repeats the tap's error, but not its fields
        if line.is_error and (program == "extractors" if is_repeat else len(self.errors) < _MAX_ERRORS):
            self.errors[line.text] = line.error or ErrorFields(cause=line.text)
        return None if is_repeat else line

    def _count(self, counter: Metric, readable: str | None) -> LogLine:
        stream, total = str(counter.tags.get("stream", "")), counter.tags.get("total")
        self._rows[stream] += int(counter.value)
        rows = self._rows[stream]
        self.fraction = min(rows / total, 1) if isinstance(total, int) and total > 0 else None
        self.message = excerpt(readable or f"Stream {stream!r}: " * bool(stream) + f"{rows:,} rows read.")
        return LogLine("info", self.message)

    def _end_block(self, event: dict[str, Any]) -> None:
        """Take in the end of what Meltano calls a block: one load, or one other step of the job."""
        if event["success"]:
            self.loads_done += event["block_type"] == "ExtractLoadBlocks"
            self.fraction, self.errors, self._rows = None, {}, Counter()
            return
        reason, codes = str(event.get("err")), event.get("exit_codes")
        failed = {program: code for program, code in codes.items() if code} if isinstance(codes, dict) else {}
        self.failed_to_start = not codes and event["block_type"] == "ExtractLoadBlocks"
        if failed:
            reason += f" (exit code {', '.join(map(str, failed.values()))})"
            self._kind = ErrorKind.INTERRUPTED if all(code in _KILLED for code in failed.values()) else None
        elif "\n" in reason:
            self._kind = discovery_error_kind(reason)
            reason = f"Discovery failed: {discovery_error(reason)}"
        self._reason, self._failed_program = self._reason or reason, next(iter(failed), "")

    def failure_kind(self, exit_code: int) -> str | None:
        """Return the `ErrorKind` of the failure, if it is known."""
        if exit_code < 0 or self.timed_out:
            return ErrorKind.INTERRUPTED
        if self.errors:
            return next((error.kind for error in self.errors.values() if error.kind), None)
        return self._kind

    def failure(self, exit_code: int) -> str:
        """Return why the run failed, in one line."""
        if exit_code < 0:
            return f"Meltano was killed by signal {-exit_code}. Run it again."
        if self.errors:
            return " ".join(self.errors)
        reason = excerpt(self._reason or f"Meltano ended with exit code {exit_code}", 1000).rstrip(".")
        last_line = None if self.timed_out else self._last_lines.get(self._failed_program)
        return f"{reason}. Its last line: {last_line}" if last_line else f"{reason}."
