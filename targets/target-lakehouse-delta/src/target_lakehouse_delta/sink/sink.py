"""One stream on its way into one table or file, and its audit row."""

from dataclasses import dataclass

from msgspec.structs import replace

from lakehouse_kit import ConnectorError
from lakehouse_kit.fields.stream_maps import MappedStream
from lakehouse_kit.protocol.receipts import Mode, Proof, Receipt, Stamp
from target_lakehouse_delta.audit.audit_log import KILLED, AuditRow
from target_lakehouse_delta.audit.open_runs import PendingCommit
from target_lakehouse_delta.delta.destination import TableDestination
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.files.destination import FileDestination
from target_lakehouse_delta.settings import LoadMethod
from target_lakehouse_delta.sink import quarantine
from target_lakehouse_delta.sink.context import Context
from target_lakehouse_delta.sink.staging import Staged, Staging

_NO_KEY = (
    "an upsert needs a key, and the stream has none. "
    "Set key_properties for it under streams, or load_method: append-only."
)


@dataclass(frozen=True, kw_only=True)
class Occasion:
    """Why a commit is made now."""

    receipt: Receipt | None = None
    version: int | None = None
    activates: bool = False  # only the rows of `version` stay
    final: bool = False  # with this commit the stream has succeeded
    proof: Proof = Proof.NONE


class Sink:
    def __init__(self, context: Context, name: str) -> None:
        self._context = context
        self.name = name
        self.row = replace(context.blank_row, stream=name, source_table=name)
        self.settings = context.settings.of(name)
        self.configured = context.settings.method_of(name)
        self.method: LoadMethod = "append-only"
        self.staging: Staging | None = None
        self._keys: tuple[str, ...] = ()
        self._soft_delete_keys: tuple[str, ...] = ()
        self._activated = False
        self._destination: TableDestination | FileDestination | None = None
        self._quarantine: TableDestination | None = None

    @property
    def table(self) -> TableDestination | None:
        return self._destination if isinstance(self._destination, TableDestination) else None

    @property
    def writes_once(self) -> bool:
        """Whether each commit replaces the one before, so that none can be made half way."""
        return self.method == "overwrite" or self.settings.file is not None

    def _claim(self) -> None:
        if self._destination is None:
            self._destination = self._context.destination(self.name)
            self.row = replace(self.row, target_table=self._destination.name)
            if self._context.settings.on_invalid == "quarantine":
                self._quarantine = self._context.quarantine(self.name)

    def prepare(self, mapped: MappedStream | None, receipt: Receipt | None) -> None:
        """Take a new SCHEMA or a new extract, and choose the load method."""
        self._claim()
        mapped = mapped or (self.staging.mapped if self.staging else None)
        mode = receipt.mode if receipt else None
        keys = tuple(self.settings.key_properties or ())
        if mapped and self.settings.key_properties is None:
            keys = mapped.keys
        self.method = self._choose(mode, keys)
        self.row = replace(self.row, load_method=self.method, source_table=(receipt and receipt.source) or self.name)
        if mapped is None:
            return
        if self.method == "upsert" and not keys and mapped.schema["properties"]:
            raise ConnectorError(_NO_KEY)
        by_key = self.method == "upsert" or (self.method == "overwrite" and mode is None and self.table is not None)
        self._keys = keys if by_key else ()
        self._soft_delete_keys = () if self._context.settings.hard_delete else keys
        never_null = self._keys
        if receipt and mode is Mode.LOG:
            if not (receipt.partition_column and receipt.sequence_column):
                raise ConnectorError("its log receipt lacks partition_column or sequence_column.", "Correct the tap.")
            never_null += (receipt.partition_column, receipt.sequence_column)
        if self.staging:
            self.staging.describe(mapped, never_null)
        else:
            self.staging = Staging(self._context, mapped, never_null)

    def _choose(self, mode: Mode | None, keys: tuple[str, ...]) -> LoadMethod:
        file, is_incremental = self.settings.file, mode in (Mode.CHANGES, Mode.LOG)
        if file is not None:
            if is_incremental and "{run_id}" not in file:
                raise ConnectorError(
                    f"a {mode} stream sends only what is new, which would replace all of {file}.",
                    "Put {run_id} in the file's path.",
                )
            return "append-only" if is_incremental else "overwrite"
        if self.configured == "overwrite" and is_incremental:
            raise ConnectorError(
                f"a {mode} stream sends only what is new, and load_method: overwrite would keep only that.",
                "Unset load_method.",
            )
        if self.configured and not (self.configured == "overwrite" and self._activated):
            return self.configured
        if mode is Mode.SNAPSHOT:
            return "overwrite"
        return "upsert" if mode is Mode.CHANGES or (mode is None and keys) else "append-only"

    def check_final(self) -> None:
        """Raise now if the last commit of a stream with no closing signal would be refused."""
        if self.method == "overwrite" and self.table and self.staging:
            self.table.check_overwrite(self._request(self.staging, self.staging.safe(), Occasion()))

    def check_resumption(self, receipt: Receipt) -> str | None:
        """Raise if a log does not go on where the table stops. Return the gap, if the settings allow one."""
        if self.table is None:
            return None
        gap = self.table.find_position_gap(receipt)
        return self._accept(gap, "Restore the tap's state or let it start earlier. If they are gone,")

    def check_stamp(self, stamp: Stamp) -> str | None:
        """Raise if the table lacks rows that the tap's state builds on. Return the gap, if the settings allow one."""
        if self.table is None:
            return None
        gap = self.table.find_lost_rows(stamp)
        return self._accept(gap, "Run the tap without its state (meltano run --full-refresh), or")

    def _accept(self, gap: str | None, remedy: str) -> str | None:
        if gap and not self.settings.allow_gap:
            raise ConnectorError(f"{gap}. {remedy} set allow_gap: true for the stream, under streams, for one run.")
        return gap and f"Accepted that {gap}."

    def commit(self, occasion: Occasion) -> None:
        """Commit the rows up to the last checkpoint."""
        if self.staging is None or self._destination is None:
            return
        context, staged = self._context, self.staging.take_safe()
        is_stamped = occasion.receipt is not None and occasion.receipt.stamp is not None  # though a map left no row
        if not (
            staged.blocks or staged.rejects or staged.parents or occasion.final or occasion.activates or is_stamped
        ):
            return
        request = self._request(self.staging, staged, occasion)
        if request.method == "upsert" and request.rows and not request.keys:  # rows under an empty SCHEMA
            raise ConnectorError(_NO_KEY)
        if self._quarantine and request.rejected:  # first, so that no kill can lose them
            self._quarantine.commit(
                CommitRequest(method="append-only", blocks=staged.rejects, declared=quarantine.SCHEMA)
            )
            self.row = replace(self.row, rows_rejected=self.row.rows_rejected + request.rejected)
        row = replace(self.row, rows_transferred=self.row.rows_transferred + request.rows)
        if occasion.activates:
            row = replace(row, load_method=request.method)
        write, commit = self._destination.prepare(request)
        context.note_progress(PendingCommit(write, _ended(row, occasion)))
        self.row = row.plus(commit())
        if occasion.activates:  # rows of the version that come after it must add to it
            self._activated = True
            self.method = self._choose(None, self._keys)

    def _request(self, staging: Staging, staged: Staged, occasion: Occasion) -> CommitRequest:
        return CommitRequest(
            method="overwrite" if occasion.activates else self.method,
            blocks=[block for block in staged.blocks if not occasion.activates or block.tag == occasion.version],
            declared=staging.declared,
            parents=staged.parents,
            keys=self._keys,
            soft_delete_keys=self._soft_delete_keys,
            case_insensitive=staging.case_insensitive,
            masks=staging.masks,
            separator=self._context.settings.separator,
            inferred=staging.mapped.schema.get("additionalProperties") is True,
            hard_delete=self._context.settings.hard_delete,
            keep_metadata=self._context.settings.add_record_metadata,
            rejected=sum(block.rows for block in staged.rejects),
            receipt=occasion.receipt,
            version=occasion.version,
            closed=occasion.activates or occasion.receipt is not None,
            settings=self.settings,
            run_id=self.row.pipeline_run_id,
        )


def _ended(row: AuditRow, occasion: Occasion) -> AuditRow:
    return row.ended(None, occasion.proof) if occasion.final else row.ended(KILLED)
