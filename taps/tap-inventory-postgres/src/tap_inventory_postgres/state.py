"""What the tap keeps in a stream's state."""

import msgspec

from lakehouse_kit import Stored, StreamState


class Pending(msgspec.Struct, frozen=True):
    """A value that becomes the bookmark once these transactions have ended."""

    value: Stored
    transactions: list[str]


class TableState(StreamState, frozen=True):
    withheld: dict[str, str] | None = None  # the names of deselected columns, by `<table oid>.<column number>`
    server: list[str] | None = None  # `Server.digests`
    shape: str | None = None  # `Plan.shape`
    start_date: str | None = None  # of the first run, if it left out older rows
    pending: Pending | None = None
    xmin: int | None = None  # this or `checksum` finds late rows
    checksum: str | None = None
    lsn: str | int | None = None  # its position in the change log. A number is another tap's
