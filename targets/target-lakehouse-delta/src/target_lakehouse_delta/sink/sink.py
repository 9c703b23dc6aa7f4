"""Writes one stream into one table or file."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind, KeyComparison, classified_as
from lakehouse_kit.fields.masks import masks
from lakehouse_kit.fields.stream_maps import MappedStream
from lakehouse_kit.protocol.receipts import Mode, Proof, Receipt, Stamp
from target_lakehouse_delta.audit.audit_log import KILLED, AuditRow
from target_lakehouse_delta.audit.open_runs import PendingCommit
from target_lakehouse_delta.commit.actions import Commit
from target_lakehouse_delta.delta.destination import TableDestination, TableWrite
from target_lakehouse_delta.delta.guards import log_positions, lost_rows
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.files.destination import FileDestination
from target_lakehouse_delta.remedies import use_receipts
from target_lakehouse_delta.settings import LoadMethod
from target_lakehouse_delta.sink import quarantine
from target_lakehouse_delta.sink.context import RunContext
from target_lakehouse_delta.sink.staging import Staged, Staging
from target_lakehouse_delta.storage.spool import Block

if TYPE_CHECKING:
    from target_lakehouse_delta.sink.commit_checks import CommitChecks

_KEYED_METHODS = {"upsert": "an upsert", "history": "load_method: history"}


class Sink:
    """Chooses the load method, turns staged rows into a `CommitRequest`, and keeps the stream's audit row."""

    def __init__(self, context: RunContext, name: str, row: AuditRow) -> None:
        self._context, self.name = context, name
        self.settings = context.settings.of(name)
        self.staging = Staging(context)
        self._template: CommitRequest | None = None  # what all commits share, from the first SCHEMA on
        self._extract_id: str | None = None
        self.keyless_fields: frozenset[str] | None = None  # its unmapped fields, if it drops repeats by their values
        self.bookmark_field: str | None = None  # the replication key that its SCHEMA names
        self._activated = False  # an ACTIVATE_VERSION has replaced the table in this run
        self._destination: TableDestination | FileDestination | None = None
        self._quarantine: TableDestination | None = None
        self._checks: CommitChecks | None = None
        self.set_row(replace(row, stream=name, source_table=name))

    @property
    def table(self) -> TableDestination | None:
        return self._destination if isinstance(self._destination, TableDestination) else None

    def set_row(self, row: AuditRow) -> None:
        self.row = row
        self._context.set_audit_row(self, row)

    def update_row(self, **changes: object) -> None:
        self.set_row(replace(self.row, **changes))

    @property
    def children(self) -> Sequence["Sink"]:
        """The sinks of the child tables, under `unnest`."""
        return ()

    def _open(self, destination: TableDestination | FileDestination, table: str | None = None) -> None:
        """`table` is the table's name, unless the stream's settings give it."""
        self._destination = destination
        self.update_row(target_table=destination.name)
        if self._context.settings.on_invalid == "quarantine":
            self._quarantine = self._context.quarantine(self.name, table)
        keeps_rejected_keys = self._quarantine and self.settings.load_method == "history"
        if self.settings.checks or self.settings.on_schema_change == "fail" or keeps_rejected_keys:
            from target_lakehouse_delta.sink import commit_checks  # most runs have none, and start sooner

            self._checks = commit_checks.CommitChecks(self._context, self.name, destination)

    def prepare(self, mapped: MappedStream | None, receipt: Receipt | None, *, knows_keys: bool) -> None:
        """Open the destination and choose the load method. `mapped` is None if no SCHEMA has come yet."""
        settings = self._context.settings
        if self._destination is None:
            self._open(self._context.destination(self.name))
        if receipt and self.table and receipt.id != self._extract_id:
            self._extract_id = receipt.id
            self.table.open_extract(receipt.stamp)
        mode, configured_keys = receipt.mode if receipt else None, self.settings.key_properties
        keys = mapped.keys if mapped and configured_keys is None else tuple(configured_keys or ())
        method = self._choose_method(mode, has_key=bool(keys) or (mode is Mode.CHANGES and not knows_keys))
        is_resync = bool(receipt and receipt.resync)
        method = "overwrite" if is_resync and method == "upsert" else method
        self.update_row(load_method=method, source_table=(receipt and receipt.source) or self.name)
        if mapped is None:
            return
        if method in _KEYED_METHODS and not keys and mapped.schema["properties"]:
            raise _no_key(method)
        is_plain = receipt is None or receipt.proof is Proof.EXIT_CODE  # such taps rely on the last row of a key to win
        by_key = method in _KEYED_METHODS or (method == "overwrite" and (is_plain or is_resync) and bool(self.table))
        never_null = keys if by_key else ()
        if receipt and mode is Mode.LOG:
            if not (receipt.partition_column and receipt.sequence_column):
                raise ConnectorError("its log receipt lacks partition_column or sequence_column.", "Correct the tap.")
            never_null += (receipt.partition_column, receipt.sequence_column)
        self.staging.set_schema(mapped, never_null)
        is_inferred, fields = mapped.schema.get("additionalProperties") is True, mapped.schema["properties"].items()
        is_open = mapped.schema.get("additionalProperties", is_plain) is not False  # plain taps send undeclared fields
        comparisons = {name: how for name, one in fields if any(how := KeyComparison.of(one))}
        drops_repeats = mode is Mode.CHANGES and method == "append-only" and not keys and self.table is not None
        self.keyless_fields = frozenset(mapped.schema["properties"]) - mapped.computed if drops_repeats else None
        self._template = CommitRequest(
            method=method,
            declared=self.staging.declared,
            keys=keys if by_key else (),
            drops_repeats=drops_repeats or (is_resync and method == "append-only" and self.table is not None),
            soft_delete_keys=() if settings.hard_delete else keys,
            comparisons=comparisons,
            masks=masks(mapped, mapped.source_schema.get("properties", ()), (), is_open=is_open),
            separator=settings.separator,
            inferred=is_inferred,
            hard_delete=settings.hard_delete,
            keep_metadata=settings.add_record_metadata,
            settings=self.settings,
            run_id=self.row.pipeline_run_id,
        )
        if self._checks:
            self._checks.set_schema(self._template, keys, is_complete=not is_open)

    @classified_as(ErrorKind.CONFIGURATION)
    def _choose_method(self, mode: Mode | None, *, has_key: bool) -> LoadMethod:
        file, configured = self.settings.file, self.settings.load_method
        is_incremental, only_new = mode in (Mode.CHANGES, Mode.LOG), f"a {mode} stream sends only what is new"
        if configured == "history" and (file is not None or mode is Mode.LOG):
            what = "a file has no versions" if file else "a log's events never change"
            raise ConnectorError(
                f"{what}, so load_method: history cannot apply.", "Set it under streams, for other streams only."
            )
        if file is not None:
            if is_incremental and "{run_id}" not in file:
                raise ConnectorError(
                    f"{only_new}, which would replace all of {file}.", "Put {run_id} in the file's path."
                )
            return "append-only" if is_incremental else "overwrite"
        if configured == "overwrite" and is_incremental:
            raise ConnectorError(f"{only_new}, and load_method: overwrite would keep only that.", "Unset load_method.")
        if configured and not (configured == "overwrite" and self._activated):
            return configured
        if mode is Mode.SNAPSHOT:
            return "overwrite"
        return "upsert" if has_key and mode is not Mode.LOG else "append-only"

    def check_log_positions(self, receipt: Receipt) -> str | None:
        """Raise if a log does not continue where the table stops. Return an audit note if the gap is allowed."""
        gap = log_positions.find_gap(self.table.open().metadata, receipt) if self.table else None
        return self._accept(
            gap, "Restore the tap's state or let it start earlier. If they are gone,", ErrorKind.INCOMPLETE
        )

    def check_stamp(self, stamp: Stamp | None) -> str | None:
        """Raise if the table lacks rows that the tap's state builds on. Return an audit note if that is allowed."""
        if not (self.table and stamp and (gap := lost_rows.find_gap(table := self.table.open(), stamp))):
            return None
        if lost_rows.has_stale_positions(table):
            remedy = "Restore it to its last load, or load into a new table without the tap's state. Or"
            return self._accept(gap, remedy, ErrorKind.CONFIGURATION)
        return self._accept(
            gap, "Run the tap without its state (meltano run --full-refresh), or", ErrorKind.RELOAD_REQUIRED
        )

    def _accept(self, gap: str | None, remedy: str, kind: ErrorKind) -> str | None:
        if gap and not self.settings.allow_gap:
            remedy += " set allow_gap: true for the stream, under streams, for one run."
            raise ConnectorError(f"{gap}.", remedy, kind=kind)
        return gap and f"Accepted that {gap}."

    def dry_run(self, commit: Commit) -> None:
        """Raise now if a record is invalid, a check fails, or the commit is an overwrite that would be refused."""
        self.check(commit)
        if self._template:
            request = self._request(self._template, self.staging.checkpointed(), commit)
            if request.method == "overwrite" and self.table:
                self.table.check_overwrite(request)

    def check(self, commit: Commit) -> None:
        """Raise if the checkpointed rows fail the commit's checks. Commit nothing."""
        self.staging.checkpointed()  # raises if a record is invalid
        if self._checks and (request := self._due_request(commit)):
            self._checks.check(request)

    def commit(self, commit: Commit) -> str | None:
        """Commit the checkpointed rows. Return a warning if the table may now be wrong and the target cannot tell."""
        if (request := self._due_request(commit)) is None:
            return None
        return self._write(request, self.staging.take_checkpointed().rejects, commit, request.rows + request.rejected)

    def _due_request(self, commit: Commit) -> CommitRequest | None:
        """Return the request for the checkpointed rows, or None if there is nothing to commit."""
        if self._template is None:
            return None
        staged = self.staging.checkpointed()
        is_stamped = commit.receipt is not None and commit.receipt.stamp is not None  # though a map left no row
        if not (staged.rows or staged.rejects or staged.parents or commit.final or is_stamped):
            return None
        request = self._request(self._template, staged, commit)
        if request.method in _KEYED_METHODS and request.rows and not request.keys:  # rows under an empty SCHEMA
            raise _no_key(request.method)
        return request

    def _write(self, request: CommitRequest, invalid: list[Block], commit: Commit, arrived: int) -> str | None:
        """`arrived` counts the rows that the tap has sent, with the `invalid` ones."""
        assert self._destination
        request, failed, note = self._checks.take(request) if self._checks else (request, [], None)
        rejects = CommitRequest(method="append-only", blocks=invalid + failed, declared=quarantine.SCHEMA)
        if self._quarantine and rejects.rows:  # first, so that no kill can lose them
            self._quarantine.commit(rejects)
            self.update_row(rows_rejected=self.row.rows_rejected + rejects.rows)
        row = replace(self.row, rows_transferred=self.row.rows_transferred + arrived - rejects.rows)
        if self._activates(commit):
            row = replace(row, load_method=request.method)
        write, make_commit = self._destination.prepare(request)
        self._context.save_progress(PendingCommit(write, row.ended(None if commit.final else KILLED, commit.proof)))
        had_table = isinstance(write, TableWrite) and write.after >= 0 and row.table_version is None
        self.set_row(row.plus(make_commit()))
        if self._template and self._activates(commit):  # rows of the version that come after it must add to it
            self._activated = True
            self._template = replace(self._template, method=self._choose_method(None, has_key=bool(request.keys)))
        return " ".join(filter(None, (_unproven_load_warning(request) if had_table else None, note))) or None

    def _activates(self, commit: Commit) -> bool:
        return commit.activates and self.settings.load_method != "append-only"

    def _request(self, template: CommitRequest, staged: Staged, commit: Commit) -> CommitRequest:
        activates = self._activates(commit)
        is_snapshot = activates or bool(commit.receipt and commit.receipt.mode is Mode.SNAPSHOT)
        return replace(
            template,
            method="overwrite" if activates and template.method != "history" else template.method,
            blocks=[block for block in staged.rows if not activates or block.tag == commit.version],
            parents=staged.parents,
            rejected=sum(block.rows for block in staged.rejects),
            invalid=staged.rejects[:],
            receipt=commit.receipt,
            version=commit.version,
            closed=activates or commit.receipt is not None,
            final=commit.final,
            proof=commit.proof,
            read_at=round((self.row.run_timestamp.timestamp() if is_snapshot else time.time()) * 1e6),
            bookmark_field=self.bookmark_field,
        )


def _no_key(method: str) -> ConnectorError:
    return ConnectorError(
        f"{_KEYED_METHODS[method]} needs a key, and the stream has none.",
        "Set key_properties for it under streams to columns that are unique, or unset load_method.",
        kind=ErrorKind.CONFIGURATION,
    )


def _unproven_load_warning(request: CommitRequest) -> str | None:
    """Say what may have gone wrong in a run's first commit into an existing table, if nothing proves it whole."""
    if request.method == "history" and request.is_snapshot and not request.closes_missing_keys:
        doubt = "Nothing proves that the snapshot is whole, so the keys that it lacks stay current."
        return f"{doubt} If the source always sends all rows, set allow_shrink: true for the stream, under streams."
    if request.closed or not request.rows:
        return None
    if request.method == "overwrite":
        doubt = "The table was replaced, though nothing says that the tap sent all rows. If it sent a part, the rest"
        return f"{doubt} is gone. {use_receipts()}, and unset load_method."
    if request.method == "append-only" and request.settings.load_method is None:
        doubt = "The stream has no key, so its rows were appended. Any that an earlier run sent are now in the table"
        return f"{doubt} twice. {use_receipts()}."
    return None
