"""What a plugin said in its log."""

import re

from lakehouse_kit.errors import excerpt, one_line

_PREFIX = re.compile(r"\d{4}-\d\d-\d\d [\d:,.]+ \| (\w+) *\| [^|]*\| ")
ERRORS = ("error", "critical")
NO_ANSWER = "The source did not answer in time. Check that it can be reached, or raise --timeout."


def split_level(line: str, default: str = "") -> tuple[str, str]:
    """The level of a line in the SDK's format, and its text, redacted. A line that ends in SQL stays whole."""
    prefix = _PREFIX.match(line)
    level, text = (prefix[1].lower(), line[prefix.end() :]) if prefix else (default, line)
    return level, one_line(text) if text.rstrip().endswith(";") else excerpt(text, 1000)


def problems_in(log: str, *, or_last_line: bool = True) -> list[str]:
    lines = [split_level(line) for line in log.splitlines() if line.strip()]
    errors = list(dict.fromkeys(text for level, text in lines if level in ERRORS))
    return errors or [text for level, text in lines[-1:] if or_last_line or level == "warning"]


def discovery_problem(report: str) -> str:
    """The tap's own words, out of Meltano's report of a failed discovery."""
    return " ".join(problems_in(report.rpartition("with stderr:")[2].strip())[:4])
