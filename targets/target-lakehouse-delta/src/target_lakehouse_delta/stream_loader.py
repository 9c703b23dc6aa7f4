"""Loads one stream: asks its commit policy what each message means, and has its sinks do that."""

from typing import Any

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, Record
from lakehouse_kit.errors import ErrorKind, ReportedError, classified_as, describe, excerpt, kind_of, report
from lakehouse_kit.fields.stream_maps import map_stream, pass_deletes
from lakehouse_kit.protocol.receipts import COMMIT_COLUMNS, Mode, Receipt
from lakehouse_kit.protocol.schema_inference import Inference, decode_json
from lakehouse_kit.runtime.metrics import StreamMetrics
from target_lakehouse_delta import logger
from target_lakehouse_delta.arrow.blocks import Prepared, Records
from target_lakehouse_delta.arrow.flat import FlatReader
from target_lakehouse_delta.arrow.parquet_file import ParquetFile
from target_lakehouse_delta.audit.audit_log import AuditRow
from target_lakehouse_delta.commit import actions as do
from target_lakehouse_delta.commit.plain import PlainPolicy
from target_lakehouse_delta.commit.policy import CommitPolicy, Decision
from target_lakehouse_delta.commit.receipts import ReceiptPolicy
from target_lakehouse_delta.singer.batch_files import BatchFile
from target_lakehouse_delta.singer.messages import Message, RecordBlock
from target_lakehouse_delta.sink.context import RunContext
from target_lakehouse_delta.sink.sink import Sink


class StreamLoader:
    """Carries out the decisions of one stream's policy."""

    def __init__(self, context: RunContext, name: str, policy: CommitPolicy) -> None:
        self._context, self.name, self.policy = context, name, policy
        self.error: ReportedError | None = None
        # Stream maps can turn the stream into several, or none. Its first SCHEMA shows which.
        self.sinks = [_new_sink(context, name, context.blank_row)]
        self._receipt: Receipt | None = None  # the one that opened the current extract
        self._schema: tuple[Any, list[str] | None] | None = None  # with its keys, unless it is a stand-in
        self._metrics: StreamMetrics | None = StreamMetrics(name, logger)  # None between extracts
        self._notes: dict[str, str] = {}
        self._postponed_rows = 0  # the checkpointed rows when their commit last had to wait for `min_rows`
        self._parents: list[list[Record]] = []  # of `ReplaceChildren`, until there is a SCHEMA to stage them by
        self._batch_files: list[tuple[int, BatchFile]] = []  # to delete, each with the rows received up to its end

    @property
    def flat_reader(self) -> FlatReader | None:
        """The fast parser for the stream's RECORD lines, if they can skip the stream maps."""
        return self.sinks[0].staging.flat_reader if len(self.sinks) == 1 else None

    @property
    def all_sinks(self) -> list[Sink]:
        """The sinks, each followed by those of its child tables."""
        return [one for sink in self.sinks for one in (sink, *sink.children)]

    @property
    def appends(self) -> bool:
        """Whether a commit adds rows to a table without looking for their keys."""
        return any(sink.row.load_method == "append-only" for sink in self.sinks)

    def has_full_batch(self, limit: int) -> bool:
        """Whether so many rows have been checkpointed since the last commit, or since it was postponed."""
        return self.policy.counts.checkpointed >= self._postponed_rows + limit

    def waits_for_rows(self) -> bool:
        """Whether the commit that is due must wait until a table reaches `min_rows`. Raise if it fails a check."""
        _, actions = self.policy.on_commit_due()
        try:
            for commit in (action for action in actions if isinstance(action, do.Commit)):
                self._check(commit)
        except do.EarlyCommitError:
            if not self._postponed_rows:
                logger.info("Stream %r: its commits wait until it has the rows that min_rows asks for.", self.name)
            self._postponed_rows = self.policy.counts.checkpointed
            return True
        self._postponed_rows = 0
        return False

    def parse_checkpointed(self) -> int:
        """Parse the rows of the next commit, and return their size. Raise if one is invalid."""
        staged = [sink.staging.checkpointed() for sink in self.sinks]
        return sum(block.size for one in staged for block in (*one.rows, *one.rejects, *one.parents))

    def take(self, message: RecordBlock | Message) -> None:
        """Take any message but a STATE."""
        if isinstance(message, RecordBlock):
            self._add_rows(message.records, message.version)
        elif message.type == "BATCH":
            for url in message.manifest or ():
                file = BatchFile(url, self._context.settings)
                for rows in file.read(message.encoding or {}, (message.crc32 or {}).get(url)):
                    self._add_rows(rows, message.version)
                if self._context.settings.delete_batch_files and self.policy.is_open:
                    self._batch_files.append((self.policy.counts.received, file))
        elif message.type == "SCHEMA" and not self.error:
            keys = message.key_properties or []
            if (schema := (decode_json(message.schema), [keys] if isinstance(keys, str) else keys)) != self._schema:
                self._set_schema(*schema)
            match message.bookmark_properties:
                case str(field) | [str(field), *_]:
                    for sink in self.sinks:
                        sink.bookmark_field = field
            self.apply(self.policy.on_schema(tuple(sink.settings for sink in self.sinks)))
        elif message.type == "ACTIVATE_VERSION":
            self._read_stored_version(message.version)
            if isinstance(self.policy, PlainPolicy):
                self.apply(self.policy.on_activate_version(message.version or 0))

    def take_state(self) -> int | None:
        """Return how many rows must be durable before this STATE is printed, or None for never."""
        if not self.policy.allows_state():
            return None
        self.apply(self.policy.on_state())
        return self.policy.counts.received - self.policy.counts.discarded

    def apply(self, decision: Decision) -> None:
        """If an action raises, the caller passes the error to the policy's `on_error`."""
        self.policy, actions = decision
        for action in actions:
            self._carry_out(action)
            self.policy = replace(self.policy, counts=self.policy.counts.after(action))

    def _carry_out(self, action: do.Action) -> None:
        match action:
            case do.Checkpoint():
                for sink in self.sinks:
                    sink.staging.checkpoint()
            case do.Commit():
                self._commit(action)
            case do.DryRun(commit):
                for sink in self.sinks:
                    sink.dry_run(commit)
            case do.Discard():
                self._parents, self._batch_files = [], []
                for sink in self.sinks:
                    sink.staging.discard()
            case do.OpenExtract(receipt):
                self._open_extract(receipt)
            case do.UseEmptySchema():
                self._set_schema(Inference().schema(), None)
            case do.ReplaceChildren(parents):
                self._parents.append(parents)
                self._stage_parents()
            case do.UpdateAuditRow(source_rows, note, key):
                self._update_rows(source_rows=source_rows)
                self._add_note(note, key)
            case do.CheckLogPositions(receipt):
                for sink in self.sinks:
                    self._add_note(sink.check_log_positions(receipt))
            case do.Fail(error):
                self._carry_out(do.End(ReportedError(report(logger, error, self.name), kind=kind_of(error))))
            case do.End(error, proof):
                self.error = self.error or error
                text, kind = (str(self.error), self.error.kind) if self.error else (None, None)
                for sink in self.all_sinks:
                    sink.set_row(sink.row.ended(text, proof, kind=kind))
                if self._metrics:
                    self._metrics.close(succeeded=self.error is None)
                self._metrics = None

    def _open_extract(self, receipt: Receipt) -> None:
        self._receipt, self.error = receipt, None  # this extract makes up for one that the tap gave up
        self._metrics = self._metrics or StreamMetrics(self.name, logger)
        for sink in self.all_sinks:
            sink.update_row(source_table=receipt.source or self.name, finished_at=None)
        if self._schema:
            self._set_schema(*self._schema)
        elif not self._context.settings.stream_maps:  # its table is known already, and a refusal need not wait
            self.sinks[0].prepare(None, receipt, knows_keys=False)

    @classified_as(ErrorKind.CONFIGURATION)
    def _set_schema(self, schema: Any, sent_keys: list[str] | None) -> None:
        if not isinstance(schema, dict) or not isinstance(schema.get("properties"), dict):
            raise ConnectorError("its SCHEMA has no properties.", "Correct the tap.")
        self._schema, keys, settings = (schema, sent_keys), sent_keys or [], self._context.settings
        is_changes = self._receipt and self._receipt.mode is Mode.CHANGES
        kept = [name for name in COMMIT_COLUMNS if is_changes and name in schema["properties"]]
        streams = map_stream(settings, self.name, schema, keys, kept)
        if self._receipt is None or is_changes:  # in other modes `_sdc_deleted_at` is data
            table_keys = [settings.of(stream.name).key_properties or stream.keys for stream in streams]
            streams = pass_deletes(settings, self.name, schema, keys, streams, table_keys)
        names = [stream.name for stream in streams]
        if len(set(names)) < len(names):
            raise ConnectorError("two of its stream maps have the same name.", "Rename one in stream_maps.")
        if names != [sink.name for sink in self.sinks]:  # the stream maps' outputs take over the stream's audit row
            row = self._context.take_audit_row(self.sinks[0])
            self.sinks = [_new_sink(self._context, name, row) for name in names]
        for sink, stream in zip(self.sinks, streams, strict=True):
            sink.prepare(stream, self._receipt, knows_keys=sent_keys is not None)
        if isinstance(self.policy, ReceiptPolicy):
            keyless = tuple(sink.keyless_fields for sink in self.sinks if sink.keyless_fields is not None)
            self.policy = replace(self.policy, keyless_fields=keyless)
        self._stage_parents()

    def _add_rows(self, rows: Records | Prepared | ParquetFile, version: int | None) -> None:
        self._read_stored_version(version)
        self.apply(self.policy.on_rows(len(rows), version))
        if self.policy.is_open:
            if self._schema is None:
                raise ConnectorError("a record came before its SCHEMA.", "Correct the tap.")
            for sink in self.sinks:
                sink.staging.add(rows, self.policy.label(version))
            if self._metrics:
                self._metrics.add(len(rows))

    def _stage_parents(self) -> None:
        while self._parents and self._schema:
            parents = self._parents.pop(0)
            for sink in self.sinks:
                sink.staging.add_parents(parents)

    def _read_stored_version(self, version: int | None) -> None:
        """Tell a plain policy what the tables hold, when a message first has a version."""
        uses_versions = self._context.settings.process_activate_version_messages
        if uses_versions and isinstance(self.policy, PlainPolicy) and self.policy.needs_stored_version(version):
            tables = [sink.table.active_version() for sink in self.sinks if sink.table]
            versions = {active for active, _ in tables}
            active = versions.pop() if len(versions) == 1 else None
            self.policy = replace(self.policy, active=active, has_rows=any(has_rows for _, has_rows in tables))

    def _add_note(self, note: str | None, key: str | None = None) -> None:
        """Add to the audit rows' note. A later note with the same key replaces this one."""
        if note and note != self._notes.get(key or note):
            self._notes[key or note] = note
            self._update_rows(note=excerpt(" ".join(dict.fromkeys(self._notes.values())), 3000))
            self._context.save_progress()  # before a STATE can pass what the note is about

    def _update_rows(self, **changes: object) -> None:
        for sink in self.sinks:
            sink.update_row(**changes)

    def _check(self, commit: do.Commit) -> None:
        for sink in self.sinks:
            self._add_note(sink.check_stamp(commit.builds_on))
            sink.check(commit)

    def _commit(self, commit: do.Commit) -> None:
        self._check(commit)
        for sink in self.sinks:
            if warning := sink.commit(commit):
                logger.warning("Stream %r: %s", sink.name, warning)
                self._add_note(warning)
        counts = self.policy.counts
        while self._batch_files and self._batch_files[0][0] <= counts.received - counts.pending:
            _, file = self._batch_files.pop(0)
            try:
                file.delete()
            except Exception as error:
                logger.warning("Could not delete the BATCH file %s: %s", file.name, describe(error))


def _new_sink(context: RunContext, name: str, row: AuditRow) -> Sink:
    if not context.settings.of(name).unnest:
        return Sink(context, name, row)
    from target_lakehouse_delta.unnest.parent_sink import ParentSink  # most runs unnest nothing, and start sooner

    return ParentSink(context, name, row)
