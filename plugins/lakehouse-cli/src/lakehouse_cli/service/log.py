"""The service's log: one line for each thing that it does or sees, on standard output."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from lakehouse_cli.output import echo
from lakehouse_kit.errors import describe, one_line


class ServiceLog:
    def __init__(self, zone: ZoneInfo) -> None:
        self.zone = zone
        self._problems: dict[str, str] = {}

    def time(self, time: datetime) -> str:
        return f"{time.astimezone(self.zone):%Y-%m-%d %H:%M:%S %Z}"

    def write(self, subject: str, text: str) -> None:
        echo(f"{self.time(datetime.now(UTC))} {subject}: {one_line(text)}")

    def problem(self, subject: str, text: str) -> None:
        """Write a problem once, however often it is seen, until an empty text says that it is over."""
        if text and text != self._problems.get(subject):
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
