"""One stream during a run: it takes the stream's rows and messages, and keeps its counts, bookmark and receipts."""

import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from msgspec import UNSET, structs

from lakehouse_kit.bookmarks import HighWatermark, stored
from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.errors import ErrorKind, naming_stream
from lakehouse_kit.fields.stream_maps import MappedStream
from lakehouse_kit.protocol.blocks import Block, column_values
from lakehouse_kit.protocol.messages import Record, json_text
from lakehouse_kit.protocol.receipts import Mode, Proof, Receipt, Status, digest, refuse_miscount
from lakehouse_kit.runtime.metrics import StreamMetrics
from lakehouse_kit.secrets import redact
from lakehouse_kit.state import OutputState, StreamState
from lakehouse_kit.stream import LakehouseStream, LogStream
from lakehouse_kit.stream_messages import (
    Bookmark,
    EncodedBlock,
    EncodedRows,
    LogPositions,
    ReplaceChildren,
    Report,
    Rows,
    Schema,
    State,
    StreamMessage,
)
from lakehouse_kit.stream_schema import StreamSchema
from lakehouse_kit.stream_writer import StreamWriter
from lakehouse_kit.table_versions import TableVersions, hiding_rules


class StreamSync:
    """Selects a stream's fields, passes its rows to its writers, and puts its bookmark and receipts into the state.

    A parent that is not selected has one too, with no writers, since its bookmark and proof are its children's.
    """

    def __init__(self, stream: LakehouseStream, ancestors: Sequence["StreamSync"], state: OutputState) -> None:
        self.stream = stream
        self._ancestors = ancestors
        self._state = state
        self._context = stream.tap.run_context
        self._versions = TableVersions(stream, state)
        self._started = datetime.now(UTC)
        self._fields = stream.fields
        self._infers_schema = stream.infers_schema
        self._schema = None if stream.infers_schema else stream.schema  # None while it is inferred from records
        self._withheld = set[str]()
        self._facts = Report(stream)  # the latest value of each field
        self._positions = LogPositions(stream, None)
        self._yielded_state: StreamState | None = None
        self._entry: dict[str, Any] | None = None  # an SDK stream's whole state
        self._bookmark: Bookmark | None = None
        self._yields_bookmarks = False
        self.open(Mode.SNAPSHOT if stream.is_resync else stream.mode)

    def open(self, mode: Mode) -> None:
        """Start an extract, and put its opening receipt into the state. This does no source I/O."""
        stream = self.stream
        self.mode, self.is_open, self.rows_read = mode, stream.is_active, 0
        self._id = uuid.uuid4().hex
        self._stamped_rows: dict[StreamWriter, int] = {}
        self._metrics: StreamMetrics | None = None
        self._writers = list(map(self._new_writer, self._mapped_streams()))
        self._save_receipts(Status.RUNNING)

    def _new_writer(self, mapped: MappedStream) -> StreamWriter:
        stream, settings, history = self.stream, self.stream.tap.settings, self._versions.history(mapped)
        self._state.senders.setdefault(mapped.name, set()).add(stream.name)
        fixed = list(filter(self._fields.selection.keeps, stream.field_schemas)) if self._schema is None else None
        schema = StreamSchema(
            history,
            hiding_rules(self._fields, mapped),
            fixed,
            is_snapshot=self.mode is Mode.SNAPSHOT,
            kept_columns=stream.kept_columns,
            overrides=self._fields.overrides,
        )
        # The rows of a BATCH file have no version, so an activation would delete them too.
        has_versions = settings.emit_activate_version_messages and not (settings.batch_config or settings.ad_hoc)
        version = history.version_for(self.mode, self._state.started_ms) if has_versions else None
        self._context.versions[mapped.name] = version
        is_urgent = settings.ad_hoc or (isinstance(stream, LogStream) and stream.follows)
        output, batches = self._state.output, settings.batch_config
        return StreamWriter(mapped, schema, output, batches, version=version, holds_rows=not is_urgent)

    def restart(self, mode: Mode) -> None:
        self.handle(Report(self.stream, source_rows=None, skipped_rows=0))
        self.open(mode)
        self.start_reading()
        self._state.write()

    def start_reading(self) -> None:
        self._metrics = StreamMetrics(self.stream.name, self.stream.logger)

    def handle(self, message: StreamMessage) -> None:
        """Act on a message that concerns no other stream."""
        match message:
            case Rows(_, block):
                self._send(block)
            case EncodedRows(_, encoded):
                self._relay(encoded)
            case Schema():
                self._declare(message)
            case State(_, dict() as entry):
                self._entry, self._yields_bookmarks = entry, True
            case State(_, StreamState() as state):
                self._yielded_state = state
            case Bookmark():
                self._bookmark, self._yields_bookmarks = message, True
            case Report():
                given = {name: value for name, value in structs.asdict(message).items() if value is not UNSET}
                self._facts = structs.replace(self._facts, **given)
            case LogPositions():
                self._positions = message
            case ReplaceChildren(_, parents):
                self._replace_children(parents)

    # Rows

    def _send(self, block: Block) -> None:
        if self._context.limit is not None:
            block = block[: self._context.limit - self.rows_read]
        if (key := self._tracked_key) and len(block):
            self._watermark.observe(column_values(block, key))
        self.rows_read += len(block)
        if not self.is_open:
            return
        if not isinstance(block, list):
            self._declare_columns(block)
        block, withheld = self._fields.apply(block)
        self._withheld |= withheld
        for writer in self._writers:
            writer.write(block)
        self._report_progress(len(block))

    def _relay(self, block: EncodedBlock) -> None:
        """Send rows that a worker has already selected, mapped and encoded."""
        assert self._schema and not self._tracked_key, "a stream with shards yields its Schema and its Bookmark"
        self.rows_read += block.rows_read
        if not self.is_open:
            return
        if (schema := self._schema | {"properties": self._schema["properties"] | block.widened}) != self._schema:
            self._set_schema(schema)
        self._withheld |= block.withheld
        for writer, lines in zip(self._writers, block.streams, strict=True):
            writer.relay(lines)
        self._report_progress(block.rows_read)

    def _report_progress(self, rows: int) -> None:
        if self._metrics:
            self._metrics.add(rows, self._source_rows or self._facts.estimated_rows or self._source_rows)

    def _declare(self, message: Schema) -> None:
        fields = self._fields.declared(message.primary_keys, message.source_fields)
        if fields.source_fields != self._fields.source_fields:
            fields.overrides.note_fields(fields.source_fields or ())  # there may be no rows, or only in workers
            for name in fields.unknown_fields:
                self._warn(f"it has no field {name!r} to hide. Check that the field was not renamed.")
        self._infers_schema = False
        if (fields, message.schema) != (self._fields, self._schema):
            self._fields = fields
            self._set_schema(message.schema)

    def _declare_columns(self, batch: Any) -> None:
        from lakehouse_kit.protocol import arrow_json

        schema = arrow_json.json_schema(batch.schema) if self._infers_schema or not self._schema else self._schema
        if (schema := arrow_json.admitting_non_finite(schema, batch)) != self._schema:
            self._set_schema(schema)

    def _set_schema(self, schema: JsonSchema) -> None:
        self._schema = schema
        for writer, mapped in zip(self._writers, self._mapped_streams(), strict=True):
            writer.declare(mapped)

    def _mapped_streams(self) -> list[MappedStream]:
        if not self.is_open:
            return []
        if self._schema is None:
            return self._fields.mapped_streams(self.stream.schema)
        return self._fields.mapped_selection(self._schema)

    def _replace_children(self, parents: Sequence[Record]) -> None:
        """Send the parents in a STATE of their own, ahead of their children. A snapshot replaces all rows anyway."""
        if self.is_open and parents and self.mode is Mode.CHANGES and not self._is_partial:
            for writer in self._writers:
                writer.flush()
            self._save_receipts(Status.RUNNING, parents=parents)
            for writer in self._writers[:1]:  # it is no checkpoint, so it waits with the rows
                self._state.output.write(writer.mapped.name, self._state.line())
            self._save_receipts(Status.RUNNING)

    # Checkpoints

    def prepare(self, *, closing: bool, is_last: bool) -> None:
        """Do the part of a checkpoint that can fail, so that a group's bookmarks move together or not at all."""
        stream = self.stream
        is_skipped = self._facts.partial and not self.rows_read  # a cap left it unread, so its table stays as it is
        ends_table = is_last or (closing and self.mode is Mode.SNAPSHOT)
        for writer in self._writers if self.is_open else ():
            if ends_table and stream.lands_when_empty and not is_skipped:  # with a SCHEMA, no rows give an empty table
                writer.write_schema()
            writer.flush()
        if closing and self.is_open and self.mode is Mode.SNAPSHOT and not self._is_partial:
            with naming_stream(stream.name):
                refuse_miscount(self._source_rows, self._rows_with_skipped)
        moves_bookmark = self._tracked_key and (closing or stream.is_sorted)
        if moves_bookmark and (value := stream.next_bookmark(self._watermark.highest)) is not None:
            self._bookmark = Bookmark(stream, stored(value))

    def checkpoint(self, *, closing: bool) -> None:
        """Put the stream's state, its bookmark and its counts into the next STATE."""
        if not self.is_open:
            return
        # If a resync fails, none of its rows land, so the next run has to start from the old state.
        if not self._is_partial and (closing or not self.stream.is_resync):
            self._save_state(closing=closing)
        replaces_table = closing and self.mode is Mode.SNAPSHOT and not self._is_partial
        for writer in (one for one in self._writers if one.has_schema):
            self._versions.save_types(writer, self._fields, replaces_table=replaces_table)
            if replaces_table:
                self._versions.activate(writer, self._rows_with_skipped, self._proof)
        if not closing:
            self._save_receipts(Status.RUNNING)
            return
        self._close(Status.PARTIAL if self._is_partial else Status.COMPLETE)
        if self._withheld:
            names = sorted(self._withheld)
            self._warn(f"Withheld {names}: the catalog deselects other fields and does not list these.")
        line = f"Stream {self.stream.name!r}: read {self.rows_read:,} records."
        self.stream.logger.info("%s", line, extra={"progress": line})  # it repeats the last `record_count`

    def fail(self, reason: str, kind: ErrorKind | None) -> None:
        if self.is_open:
            for writer in self._writers:
                self._state.output.abandon(writer.mapped.name)
            self._close(Status.FAILED, reason, kind)

    def _save_state(self, *, closing: bool) -> None:
        name = self.stream.name
        if self._yielded_state is not None:
            self._state.save(name, self._yielded_state)
        root = [self, *self._ancestors][-1]
        if self.stream in root.stream.state_holders:
            self._state.save_parent_state(name, root._latest_state if self._is_incremental else None)
        # A child with no replication key of its own keeps a copy of its parent's bookmark.
        owner = next((one for one in (self, *self._ancestors) if one.stream.replication_key), root)
        if self._is_incremental and owner._bookmark:
            self._state.save_bookmark(name, owner.stream.replication_key, owner._bookmark.value)
        elif self.mode is Mode.SNAPSHOT and closing:  # an older bookmark does not describe the new table
            self._state.save_bookmark(name, None, None)
        if self._is_resync and closing:
            self._state.save_resync(name, self._started)
        if self._entry is not None:
            self._state.save_entry(name, self._entry)
        # Later runs build on the rows so far. A snapshot counts only when it is whole, but also if it is empty.
        for writer in self._writers:
            has_new_rows = writer.rows > self._stamped_rows.get(writer, 0)
            if closing if self.mode is Mode.SNAPSHOT else has_new_rows:
                self._stamped_rows[writer] = writer.rows
                self._state.advance_stamp(writer.mapped.name)

    @property
    def _latest_state(self) -> StreamState:
        state = self._yielded_state or self.stream.saved_state
        value = self._bookmark.value if self._bookmark else self.stream.bookmark
        return structs.replace(state, replication_key=self.stream.replication_key, replication_key_value=value)

    @property
    def _tracked_key(self) -> str | None:
        """The replication key, if the kit is to take the bookmark from the rows."""
        is_tracked = self._is_incremental and self.mode is not Mode.LOG and not self._yields_bookmarks
        return self.stream.replication_key if is_tracked else None

    @property
    def _is_incremental(self) -> bool:
        """Whether the next run resumes from this one."""
        return self.mode is not Mode.SNAPSHOT or self.stream.is_resync

    @property
    def _is_resync(self) -> bool:
        """A child of a change log has no bookmark, and takes its snapshot by itself."""
        return self.mode is Mode.SNAPSHOT and (self.stream.is_resync or self.stream.is_resync_due)

    @cached_property
    def _watermark(self) -> HighWatermark:
        stream = self.stream
        return HighWatermark(self._started, stream.bookmark, order=stream.bookmark_order, is_sorted=stream.is_sorted)

    # Receipts

    def _close(self, status: Status, error: str | None = None, kind: ErrorKind | None = None) -> None:
        self._save_receipts(status, error=error, error_kind=kind)
        self.is_open = False
        if self._metrics:
            self._metrics.close(succeeded=status is not Status.FAILED)

    def _save_receipts(
        self,
        status: Status,
        *,
        error: str | None = None,
        error_kind: ErrorKind | None = None,
        parents: Sequence[Record] = (),
    ) -> None:
        """A receipt is kept under the name that the stream maps give, and counts the rows after their filters."""
        stream, fields, facts, given = self.stream, self._fields, self._facts, self._context.state
        has_state = given.is_from_a_run and bool(given.streams.get(stream.name))
        identities = stream.source_identities if facts.source_identities is UNSET else facts.source_identities
        for writer in self._writers:
            mapped = writer.mapped
            # An SDK child has no bookmark, and its rows come again with their parent. With no key, the target has to
            # look for repeats among all of its rows, which it does for an extract that does not resume.
            follows_parent = facts.resumes is True and bool(mapped.keys and given.stamps.get(mapped.name))
            receipt = Receipt(
                id=self._id,
                mode=self.mode,
                status=status,
                source=redact(stream.source),
                origin=stream.origin,
                source_ids=[digest(json_text(identity)) for identity in identities],
                proof=self._proof if status in (Status.COMPLETE, Status.PARTIAL) else None,
                rows=writer.rows,
                source_rows=None if status is Status.FAILED else self._source_rows,
                filtered=(facts.skipped_rows or 0) + writer.filtered,
                resumes=self.mode is not Mode.SNAPSHOT and (has_state or follows_parent) and facts.resumes is not False,
                resync=self._is_resync,
                stamp=self._state.stamps.get(mapped.name),
                masks=None if self.mode is Mode.LOG else fields.masks(mapped, self._schema, self._infers_schema),
                nested_masks=fields.nested_masks,
                separator=stream.tap.settings.separator,
                error=error,
                error_kind=error_kind and error_kind.value,
                note=redact(facts.note) if isinstance(facts.note, str) else None,
                replication_key=stream.replication_key if self.mode is Mode.CHANGES else None,
                parents=fields.mapped_parents(mapped, parents) if parents else [],
                log_position=facts.log_position or None,
                partition_column=stream.partition_column if isinstance(stream, LogStream) else None,
                sequence_column=stream.sequence_column if isinstance(stream, LogStream) else None,
                epoch=self._positions.epoch,
                starts=self._positions.starts,
                ends=self._positions.ends,
                reached=self._positions.reached,
            )
            self._state.save_receipt(mapped.name, receipt)

    @property
    def _source_rows(self) -> int | None:
        return self.stream.source_rows if self._facts.source_rows is UNSET else self._facts.source_rows

    @property
    def _rows_with_skipped(self) -> int:
        return self.rows_read + (self._facts.skipped_rows or 0)

    @property
    def _is_partial(self) -> bool:
        return self._context.limit is not None or any(one._facts.partial for one in (self, *self._ancestors))

    @property
    def _proof(self) -> Proof:
        """A child's count covers only the parents that were read, so it proves no more than theirs."""
        unproven = (one._facts.proof is Proof.NONE and one._source_rows is None for one in self._ancestors)
        if self._is_partial or any(unproven):
            return Proof.NONE
        if self._source_rows == self._rows_with_skipped:
            return Proof.SOURCE_COUNT
        return self._facts.proof or Proof.END_SIGNAL

    def _warn(self, message: str) -> None:
        self.stream.logger.warning("Stream %r: %s", self.stream.name, message)
