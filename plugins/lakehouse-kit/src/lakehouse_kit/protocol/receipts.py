"""A tap opens and closes each extract with a receipt inside a STATE message, so the target can tell if it is whole."""

import hashlib
import random
import time
from enum import StrEnum
from typing import Any

import msgspec

from lakehouse_kit.errors import ConnectorError, ErrorKind

RECEIPT_KEY = "extract"
WRAPPER_KEY = "with_receipts"  # at the top of a state. Its `extracts` has receipts by stream
METADATA_PREFIX = "_sdc_"
DELETED_AT = "_sdc_deleted_at"  # in `changes`, a row that has it is a delete
#: In `changes` from a change log, these say how a row was committed. A history table uses them, and no table has them.
COMMIT_COLUMNS = COMMIT_POSITION, COMMIT_TIME, UNCHANGED_FIELDS = "_sdc_commit_lsn", "_sdc_commit_at", "_sdc_unchanged"


class Mode(StrEnum):
    SNAPSHOT = "snapshot"  # all rows, which replace the table
    CHANGES = "changes"  # rows to upsert or delete by key
    LOG = "log"  # events to append, each with a position


class Status(StrEnum):
    RUNNING = "running"
    COMPLETE = "complete"
    PARTIAL = "partial"
    FAILED = "failed"


class Proof(StrEnum):
    """Why an extract is known to be whole. The weakest comes last."""

    SOURCE_COUNT = "source_count"  # the source's own count agrees
    END_SIGNAL = "end_signal"  # the source said that there is no more
    EXIT_CODE = "exit_code"  # someone else's tap exited with 0
    NONE = "none"

    @property
    def verifies(self) -> bool:
        return self in (Proof.SOURCE_COUNT, Proof.END_SIGNAL)


class Stamp(msgspec.Struct, frozen=True):
    """When a stream last sent rows. The table stores it too, so the target can see if a table lacks those rows."""

    chain: int  # names the runs that hand on one state. There are only 256, so that a table stores few of them
    at: int  # microseconds since 1970


def next_stamp(last: Stamp | None) -> Stamp:
    now = time.time_ns() // 1000
    return Stamp(last.chain, max(now, last.at + 1)) if last else Stamp(random.SystemRandom().randrange(256), now)


def digest(text: str) -> str:
    """For `masks` and `source_ids`: a receipt shows no hidden field's name, no salt and no header's value."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


class Receipt(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a tap says of one extract, which is one read of one stream. docs/receipts.md has the protocol."""

    id: str
    mode: Mode
    source: str | None = None
    origin: str | None = None
    source_ids: list[str] = []  # digests of what the source is. A table takes it if any one is the table's
    status: Status
    proof: Proof | None = None  # in the closing receipt, unless the extract failed. `exit_code` is in earlier ones too
    rows: int | None = None
    batches: int = 0  # BATCH messages whose rows `rows` leaves out, because their sender has not read the files
    source_rows: int | None = None
    filtered: int = 0  # rows that the tap read, and its own stream maps left out
    resumes: bool = False  # its rows build on what an earlier run has loaded
    resync: bool = False  # an incremental stream's snapshot, which is to remove the rows that it lacks
    stamp: Stamp | None = None  # of the last checkpoint that had rows, in this run or an earlier one
    masks: dict[str, str] | None = None  # by `digest`: each field that is deselected or mapped, and how
    nested_masks: dict[str, str] = {}  # the same for the deselected fields inside objects
    separator: str | None = None  # if the tap flattens objects: what joins the names
    error: str | None = None
    error_kind: str | None = None  # an `ErrorKind`. It is text, since a newer tap may know more of them
    note: str | None = None  # for the audit row of a run that succeeds
    # `changes` only: the column that the tap's bookmark is a value of. The tap may send rows from the bookmark again.
    replication_key: str | None = None
    # `changes` only: the rows that follow replace all children of these parents. Each is {column: value}.
    parents: list[dict[str, Any]] = []
    # A closing `snapshot` only: it has every change before this position in the source's change log.
    log_position: int | None = None
    # `log` extracts only: the columns that hold an event's position, and the log that it counts in.
    partition_column: str | None = None
    sequence_column: str | None = None
    epoch: str | None = None
    starts: dict[str, int] = {}  # the first sequence number of each partition that is read with no bookmark
    ends: dict[str, int] = {}  # the last one of each partition whose bookmark lay past it
    reached: dict[str, int] = {}  # the last one that was read or passed over, also where no row came

    @property
    def opens(self) -> bool:
        return self.status is Status.RUNNING and not (self.rows or self.batches)

    def to_state(self) -> dict[str, Any]:
        value: dict[str, Any] = msgspec.to_builtins(self)
        if self.status in (Status.COMPLETE, Status.PARTIAL):
            value["source_rows"] = self.source_rows
        return value


def refuse_miscount(source_rows: int | None, rows: int) -> None:
    """Raise if a snapshot differs from the source's own count."""
    if source_rows not in (None, rows):
        raise ConnectorError(
            f"the source counted {source_rows:,} rows, but the snapshot has {rows:,}.",
            "Run again; if they still differ, correct how the tap reads or counts the rows.",
            kind=ErrorKind.INCOMPLETE,
        )


def stamp_in(bookmark: dict[str, Any]) -> Stamp | None:
    """Return the stamp of a bookmark's receipt, which is all that the next run keeps of it."""
    try:
        return msgspec.convert(bookmark.get(RECEIPT_KEY), Receipt).stamp
    except msgspec.ValidationError:
        return None


def receipts_in(state: object) -> list[tuple[str, Receipt]]:
    """Each stream's receipt in a STATE value. Other taps' state may have any shape, and holds none.

    A STATE that names one stream's reread parents is no checkpoint for the others, whose children may be yet to come.
    """
    receipts = []
    top = _members(state)
    found = {stream: _members(entry).get(RECEIPT_KEY) for stream, entry in _members(top.get("bookmarks")).items()}
    for stream, value in (found | _members(_members(top.get(WRAPPER_KEY)).get("extracts"))).items():
        if isinstance(value, dict) and value.keys() >= {"id", "mode", "status"}:
            try:
                receipts.append((stream, msgspec.convert(value, Receipt)))
            except msgspec.ValidationError as error:
                raise ConnectorError(
                    f"its receipt cannot be read ({error}).",
                    "Use a tap and a target of the same release.",
                    stream=stream,
                    kind=ErrorKind.CONFIGURATION,
                ) from None
    return [(stream, receipt) for stream, receipt in receipts if receipt.parents] or receipts


def _members(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
