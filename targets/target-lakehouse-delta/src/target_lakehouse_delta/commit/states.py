"""Holds the tap's STATE back until the rows before it are committed."""

from collections.abc import Iterable

from lakehouse_kit.protocol import messages
from target_lakehouse_delta.commit.intake import Intake


class States:
    def __init__(self) -> None:
        self._needs: dict[Intake, int | None] = {}
        self._latest: bytes | None = None
        # The latest STATE that commits can catch up with, and the rows of each stream that came before it.
        self._reachable: tuple[bytes, dict[Intake, int | None]] | None = None

    def hold(self, text: bytes, touched: Iterable[Intake]) -> None:
        """Take a STATE. Only the streams that were `touched` since the last one have moved."""
        self._latest = text
        self._needs |= {intake: intake.at_state() for intake in touched}
        if None not in self._needs.values():
            self._reachable = (text, self._needs.copy())

    def rows_before(self, intake: Intake) -> int | None:
        """The stream's rows before the STATE that can be printed next, if there is one."""
        return None if self._reachable is None else self._reachable[1].get(intake) or 0

    def print_if_committed(self) -> None:
        if self._reachable is not None:
            text, needs = self._reachable
            if all(intake.committed >= (rows or 0) for intake, rows in needs.items()):
                self._print(text)

    def print_latest(self) -> None:
        """Once everything is committed."""
        if self._latest is not None:
            self._print(self._latest)

    def _print(self, text: bytes) -> None:
        self._reachable = None
        if text is self._latest:
            self._latest = None
        messages.write_lines(text + b"\n")
