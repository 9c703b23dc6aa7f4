"""Connects a sink to its stream's checks."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import asdict, replace

from lakehouse_kit import ConnectorError, ErrorKind
from target_lakehouse_delta.checks.checker import Checker, Verdict
from target_lakehouse_delta.delta.destination import TableDestination
from target_lakehouse_delta.delta.memory_budget import WRITES
from target_lakehouse_delta.delta.request import CommitRequest, Load
from target_lakehouse_delta.delta.table import Table
from target_lakehouse_delta.files.destination import FileDestination
from target_lakehouse_delta.sink import quarantine
from target_lakehouse_delta.sink.context import RunContext
from target_lakehouse_delta.storage.spool import Block


class Checked(NamedTuple):
    request: CommitRequest  # to commit
    rejects: list[Block]  # for the quarantine
    warning: str | None


class CommitChecks:
    """Checks each commit once, however often it is asked to."""

    def __init__(self, context: RunContext, stream: str, destination: TableDestination | FileDestination) -> None:
        self._context, self._stream, self._destination = context, stream, destination
        self._settings = context.settings.of(stream)
        if self._settings.on_schema_change == "fail" and isinstance(destination, FileDestination):
            raise ConnectorError(
                "on_schema_change: fail holds a table's columns, and cannot go with file.",
                "Set it to evolve for the stream, under streams.",
            )
        self._checker = Checker(self._settings, quarantines=context.settings.on_invalid == "quarantine")
        self._keys: Sequence[str] = ()
        self._last: tuple[object, Verdict] | None = None  # with what it depends on

    def set_schema(self, request: CommitRequest, keys: Sequence[str], *, is_complete: bool) -> None:
        """`is_complete` says that the records have no other fields, so that a wrong name need not wait for them."""
        self._keys, self._last = keys, None
        if is_complete and self._settings.checks and not self._settings.unnest:
            self._checker.check_names(self._load(request))

    def check(self, request: CommitRequest) -> Verdict:
        """Raise if the request fails a check."""
        inputs = (request.blocks, request.parents[:], request.method, request.final, request.receipt)
        if self._last is None or self._last[0] != inputs:
            self._last = inputs, self._check(request)
        return self._last[1]

    def take(self, request: CommitRequest) -> Checked:
        """Check the request, which is about to be committed, and leave out the rows that are rejected."""
        verdict, self._last = self.check(request), None
        run, spool = self._context.blank_row, self._context.spool
        rejects = [spool.put(quarantine.failed_checks(run, self._stream, one.load())) for one in verdict.rejects]
        if isinstance(self._destination, FileDestination):
            blocks = verdict.load.blocks[len(self._destination.earlier_blocks(request)) :]
            return Checked(replace(request, blocks=blocks, rejected=verdict.load.rejected), rejects, verdict.warning)
        return Checked(replace(request, apply_checks=partial(self._apply, verdict)), rejects, verdict.warning)

    def _check(self, request: CommitRequest) -> Verdict:
        destination = self._destination
        if isinstance(destination, FileDestination):
            whole = replace(request, method="overwrite", blocks=destination.earlier_blocks(request) + request.blocks)
            compares_sizes = self._settings.checks and self._settings.checks.max_shrink is not None
            return self._checker.check(self._load(whole), self._keys, destination.count_rows() if compares_sizes else 0)
        load = destination.guard(request)
        stored_bytes = 0 if load.method == "overwrite" else load.table.memory_bytes
        with WRITES.reserve(stored_bytes + sum(block.size for block in load.blocks)):
            return self._checker.check(load, self._keys)

    def _apply(self, verdict: Verdict, load: Load) -> Load:
        """If another writer has changed the table since the checks, run them again."""
        if load.table.version == verdict.load.table.version:
            return verdict.apply(load)
        again = self._checker.check(load, self._keys)
        if again.is_rejected != verdict.is_rejected:  # the quarantine has its rows already
            raise ConnectorError(
                f"another writer changed {load.table.path} during the load.",
                "Run again.",
                kind=ErrorKind.STORAGE_UNAVAILABLE,
            )
        return again.apply(load)

    def _load(self, request: CommitRequest) -> Load:
        """A file is checked as the first load of a table."""
        one = self._destination
        table = Table(one.store, one.name, None) if isinstance(one, FileDestination) else one.open()
        return Load(**asdict(request), table=table, spool=self._context.spool)
