"""The service's log: one line for each thing that it does or sees, on standard output."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from lakehouse_cli.output import echo
from lakehouse_kit.errors import describe, one_line

#: A store's error says how long it has tried, which differs each time.
_DURATION = re.compile(r"[\d.]+[nµm]?s\b")


class ServiceLog:
    def __init__(self, zone: ZoneInfo) -> None:
        self.zone = zone
        self._problems: dict[str, str] = {}

    def time(self, time: datetime) -> str:
        return f"{time.astimezone(self.zone):%Y-%m-%d %H:%M:%S %Z}"

    def write(self, subject: str, text: str) -> None:
        with suppress(OSError):  # a full disk or a closed pipe must not end the service
            echo(f"{self.time(datetime.now(UTC))} {subject}: {one_line(text)}")

    def problem_of(self, subject: str) -> str | None:
        return self._problems.get(subject) or None

    def problem(self, subject: str, text: str) -> None:
        """Write a problem once, however often it is seen, until an empty text says that it is over."""
        if text and _DURATION.sub("", text) != _DURATION.sub("", self._problems.get(subject, "")):
            self.write(subject, text)
        self._problems[subject] = text

    @contextmanager
    def catching(self, subject: str) -> Iterator[None]:
        """Write an error as a problem and go on, so that one job's fault stops no other."""
        try:
            yield
        except Exception as error:
            self.problem(subject, describe(error))
        else:
            self.problem(subject, "")
