"""One stream of the pipe. Its subclasses know when its rows may be committed."""

from typing import Any

from msgspec.structs import replace

from lakehouse_kit import ConnectorError
from lakehouse_kit.errors import describe
from lakehouse_kit.protocol.receipts import Mode, Proof, Receipt
from target_lakehouse_delta import logger
from target_lakehouse_delta.arrow.blocks import Prepared, Records
from target_lakehouse_delta.arrow.flat import FlatReader
from target_lakehouse_delta.audit.audit_log import KILLED, AuditRow
from target_lakehouse_delta.singer.batch_files import BatchFile
from target_lakehouse_delta.sink.context import Context
from target_lakehouse_delta.sink.sink import Occasion, Sink
from target_lakehouse_delta.sink.staging import Origin, Staging
from target_lakehouse_delta.sink.stream_maps import mapped_streams


class Intake:
    """`received`, `safe` and `committed` count rows: all that came, up to the last checkpoint, and stored."""

    def __init__(self, context: Context, name: str) -> None:
        self._context = context
        self.name = name
        self.receipt: Receipt | None = None
        self.received = self.safe = self.committed = 0
        self.error: str | None = None
        # Stream maps can turn it into several streams, or none. Which, shows with its first SCHEMA.
        self.sinks = [Sink(context, name)]
        self._schema: tuple[Any, ...] | None = None
        self._batch_files: list[tuple[int, BatchFile]] = []
        self._ending: AuditRow | None = None

    @property
    def is_open(self) -> bool:
        return self._ending is None

    @property
    def described(self) -> bool:
        return self._schema is not None

    @property
    def flat_reader(self) -> FlatReader | None:
        """What may parse its RECORD lines as they are read."""
        stagings = self._stagings()
        return stagings[0].flat_reader if len(stagings) == 1 else None

    def describe(self, schema: Any, keys: list[str]) -> None:
        if not isinstance(schema, dict) or not isinstance(schema.get("properties"), dict):
            raise ConnectorError("its SCHEMA has no properties.", "Correct the tap.")
        if self.error or (schema, keys) == self._schema:
            return
        self._schema = (schema, keys)
        streams = mapped_streams(self._context.settings, self.name, schema, keys, self._has_deletes)
        if len({mapped.name for mapped in streams}) < len(streams):
            raise ConnectorError("two of its stream maps have the same name.", "Rename one in stream_maps.")
        known = {sink.name: sink for sink in self.sinks}
        self.sinks = [known.get(mapped.name) or Sink(self._context, mapped.name) for mapped in streams]
        for sink, mapped in zip(self.sinks, streams, strict=True):
            sink.prepare(mapped, self.receipt)

    def add(self, rows: Records | Prepared, version: int | None) -> None:
        if self.error:
            self.received += len(rows)  # they are never committed, so no later STATE is printed
            return
        if not self.described:
            raise ConnectorError("a record came before its SCHEMA.", "Correct the tap.")
        origin = self._origin(len(rows), version)
        self.received += len(rows)
        for staging in self._stagings():
            staging.add(rows, origin)

    def add_files(self, encoding: dict[str, Any], manifest: list[str], version: int | None) -> None:
        for url in manifest:
            file = BatchFile(url, self._context.settings)
            for rows in file.read(encoding):
                self.add(rows, version)
            if self._context.settings.delete_batch_files and not self.error:
                self._batch_files.append((self.received, file))

    def activate(self, version: int) -> None:
        """Take an ACTIVATE_VERSION message."""

    def at_state(self) -> int | None:
        """Take a STATE. Return how many rows must be committed before it is printed, or None for never."""
        raise NotImplementedError

    def flush(self) -> None:
        """Commit up to the last checkpoint, if the stream commits as it goes."""
        raise NotImplementedError

    def end(self, error: str | None, proof: Proof = Proof.NONE) -> None:
        self.error = self.error or error
        self._ending = self._context.blank_row.ended(self.error, proof)
        self._batch_files.clear()
        for staging in self._stagings():
            staging.discard()

    def abandon(self, error: str) -> None:
        """The run has failed, through no fault of this stream."""
        self.end(error)

    def audit_rows(self) -> list[AuditRow]:
        """Its rows, if the run ended now."""
        ending = self._ending or self._context.blank_row.ended(KILLED)
        names = ("execution_status", "error", "verified", "proof", "finished_at")
        outcome = {name: getattr(ending, name) for name in names}
        return [replace(sink.row, **outcome) for sink in self.sinks]

    def _origin(self, rows: int, version: int | None) -> Origin:
        raise NotImplementedError

    def _has_deletes(self) -> bool:
        return self.receipt is None or self.receipt.mode is Mode.CHANGES

    def _stagings(self) -> list[Staging]:
        return [sink.staging for sink in self.sinks if sink.staging]

    def _checkpoint(self) -> None:
        self.safe = self.received
        for staging in self._stagings():
            staging.checkpoint()

    def _commit(self, occasion: Occasion) -> None:
        for sink in self.sinks:
            sink.commit(occasion)
        self._settle()

    def _settle(self) -> None:
        self.committed = self.safe
        while self._batch_files and self._batch_files[0][0] <= self.committed:
            _, file = self._batch_files.pop(0)
            try:
                file.delete()
            except Exception as error:
                logger.warning("Could not delete the BATCH file %s: %s", file.name, describe(error))
