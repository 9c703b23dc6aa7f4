"""What Meltano's log says about a run: how far it is, and why it failed."""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from lakehouse_cli.project.log_parsing import ERRORS, discovery_problem, split_level
from lakehouse_kit.errors import excerpt

_KINDS: dict[object, str] = {(False, True): "extractor", (True, False): "loader", (True, True): "mapper"}
_PROGRESS = re.compile(r"(\d[\d,]*) of (\d[\d,]*) ")


@dataclass
class Log:
    message: str = "Starting"
    fraction: float | None = None
    loads_done: int = 0
    is_busy: bool = False
    timed_out: bool = False
    _meltano_error: str | None = None
    _plugin_errors: list[str] = field(default_factory=list)
    _last_words: dict[str, str] = field(default_factory=dict)

    def take(self, line: bytes) -> str | None:
        """Return the line's text, if a person who is waiting would want it."""
        try:
            event = msgspec.json.decode(line, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeDecodeError):
            if text := excerpt(line.decode(errors="replace"), 1000):  # Meltano's own last words are plain text
                self._meltano_error = self._meltano_error or _plain_error(text)
                self._last_words["meltano"] = text
            return None
        text = str(event.get("event", ""))
        if "stdio" in event:
            kind = _KINDS.get((event.get("consumer"), event.get("producer")), "")
            return self._take_plugin_line(text, str(event.get("level")), kind)
        if text == "Block run completed" and event.get("success"):
            self.loads_done += event.get("block_type") == "ExtractLoadBlocks"
            self.fraction, self._plugin_errors = None, []
        elif text == "Block run completed":
            reason = str(event.get("err")).partition(", or ignore this check")[0]  # we have no --force
            self.is_busy = "pipeline is already running" in reason
            self._meltano_error = self._meltano_error or _with_exit_codes(reason, event.get("exit_codes"))
        elif text == "Run timed out":
            self.timed_out, self._meltano_error = True, "The run was stopped at its --timeout"
        elif text.startswith("Running job with name"):
            self.message = "Reading the source"
        return None

    def _take_plugin_line(self, text: str, level: str, kind: str) -> str | None:
        level, text = split_level(text, level)
        self._last_words[kind] = text or self._last_words.get(kind, "")
        if level in ERRORS:
            if text in self._plugin_errors:  # the target repeats the tap's
                return None
            self._plugin_errors = [*self._plugin_errors, text][:3]
        elif text.startswith("Stream "):
            self.message = text
            if progress := _PROGRESS.search(text):
                done, total = (int(number.replace(",", "")) for number in progress.groups())
                self.fraction = min(done / total, 1) if total else None
        elif level != "warning":
            return None
        return text

    def error(self, exit_code: int) -> str:
        if exit_code < 0:
            return f"Meltano was killed by signal {-exit_code}. Run the job again once five minutes have passed."
        if self._plugin_errors:
            return " ".join(self._plugin_errors)
        if self._meltano_error and "with stderr:" in self._meltano_error:
            return f"Discovery failed: {discovery_problem(self._meltano_error)}"
        reason = excerpt(self._meltano_error or f"Meltano ended with exit code {exit_code}", 1000).rstrip(".")
        # Meltano's reason starts with the kind of plugin that failed, as in "Extractor failed".
        said = self._last_words.get(reason.partition(" ")[0].lower())
        return f"{reason}. Its last words: {said}" if said else f"{reason}."


def _plain_error(text: str) -> str | None:
    return text.removeprefix("Error: ") if text.startswith("Error: ") else None


def _with_exit_codes(reason: str, codes: object) -> str:
    failed = [str(code) for code in codes.values() if code] if isinstance(codes, dict) else []
    return f"{reason} (exit code {', '.join(failed)})" if failed else reason
