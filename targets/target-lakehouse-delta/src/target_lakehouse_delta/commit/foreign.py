"""A stream from a tap that sends no receipts. Each STATE is a checkpoint, and ACTIVATE_VERSION may close it."""

from collections import Counter
from typing import Any

from lakehouse_kit import ConnectorError
from target_lakehouse_delta.commit.intake import Intake
from target_lakehouse_delta.sink.context import Context
from target_lakehouse_delta.sink.sink import Occasion
from target_lakehouse_delta.sink.staging import Origin


class ForeignIntake(Intake):
    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context, name)
        self._stored: tuple[int | None, bool] | None = None  # the active version, and whether there are rows
        self._announced: int | None = None  # the version of rows that name none
        self._after_schema = False
        self._closed_without_rows = False
        self._opened: int | None = None  # a version that has begun and is not active yet
        self._uncommitted: Counter[int | None] = Counter()  # rows by version
        self._replaced = False

    @property
    def holds_back(self) -> bool:
        """Whether its rows wait for the end of the pipe, or for their version's closing message."""
        return self._replaces_older_rows or any(sink.writes_once for sink in self.sinks)

    def describe(self, schema: Any, keys: list[str]) -> None:
        super().describe(schema, keys)
        self._after_schema = True

    def activate(self, version: int) -> None:
        # Right after a SCHEMA the message only opens a version. SDK taps send that pair again for each parent.
        closes = not self._after_schema and version in (self._announced, *self._uncommitted)
        self._announced, self._after_schema = version, False
        if self.described and not self.error and self._is_new(version):
            self._opened = version
            # With no rows the table is emptied only at the end of the pipe, since some may still follow.
            self._closed_without_rows = closes and not self._uncommitted[version]
            if closes and self._uncommitted[version]:
                self._replace(version)

    def at_state(self) -> int | None:
        if self.error or (self.holds_back and (self._opened is not None or self.received > self.committed)):
            return None
        self._checkpoint()
        return self.safe

    def can_reach(self, rows: int | None) -> bool:
        """Whether a flush would leave just this many rows committed."""
        return rows == (self.committed if self.holds_back else self.safe)

    def flush(self) -> None:
        if self.safe > self.committed and not self.holds_back:
            self._commit_as_is(final=False)

    def check(self) -> None:
        """At the end of the pipe, before any stream's last commit: raise what would fail this one."""
        for staging in self._stagings():
            staging.parse()
        if self._opened is not None and not self._uncommitted.total():
            # An emptied source and a tap that crashed at once look the same, so the user decides.
            self._closed_without_rows |= all(sink.settings.allow_shrink for sink in self.sinks)
        undecided = any(sink.configured is None and sink.table for sink in self.sinks)
        if self._replaces_older_rows and undecided and not self._closed_without_rows:
            remedy = (
                "If it never closes its versions, set load_method to overwrite (a full table) or upsert (changes)."
                if self._uncommitted.total()
                else "If the source is empty, set allow_shrink: true for the stream; else set load_method."
            )
            raise ConnectorError(
                f"version {self._opened} was opened but never closed, so nothing says that the tap finished.", remedy
            )
        if not (self._closed_without_rows or self._replaced):
            self._checkpoint()
            for sink in self.sinks:
                sink.check_final()

    def abandon(self, error: str) -> None:
        is_whole = self._replaced and self._opened is None and self.received == self.committed
        self.end(None if is_whole else error)

    def finish(self) -> None:
        if self._opened is not None and self._closed_without_rows:
            self._replace(self._opened)
        elif self.received > self.committed or not self._replaced:
            self._checkpoint()
            self._commit_as_is(final=True)
        self.end(None)

    @property
    def _replaces_older_rows(self) -> bool:
        if self._opened is None or all(sink.configured == "append-only" for sink in self.sinks):
            return False
        return self._look()[1] or self._uncommitted.total() > self._uncommitted[self._opened]

    def _replace(self, version: int) -> None:
        self._checkpoint()
        for sink in self.sinks:
            sink.commit(Occasion(version=version, activates=sink.configured != "append-only", final=True))
        self._settle()
        self._replaced = True
        self._note_commit(version)

    def _commit_as_is(self, *, final: bool) -> None:
        self._commit(Occasion(version=self._opened, final=final))
        self._note_commit(self._opened)

    def _note_commit(self, version: int | None) -> None:
        self._stored = None if version is None else (version, True)
        self._opened = None
        self._uncommitted.clear()

    def _is_new(self, version: int) -> bool:
        return self._context.settings.process_activate_version_messages and version != self._look()[0]

    def _look(self) -> tuple[int | None, bool]:
        if self._stored is None:
            tables = [sink.table.active_version() for sink in self.sinks if sink.table]
            versions = {version for version, _ in tables}
            self._stored = (
                versions.pop() if len(versions) == 1 else None,
                any(has_rows for _, has_rows in tables),
            )
        return self._stored

    def _origin(self, rows: int, version: int | None) -> Origin:
        version = self._announced if version is None else version
        self._after_schema = self._closed_without_rows = False
        if version is not None and self._is_new(version):
            self._opened = version
        self._uncommitted[version] += rows
        return Origin(version, version)
