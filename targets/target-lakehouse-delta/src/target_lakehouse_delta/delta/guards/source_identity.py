"""Keeps the rows of another source from replacing or joining a table's own."""

from itertools import islice

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind, canonical_host
from lakehouse_kit.hosts import LOOPBACK_NAMES
from lakehouse_kit.protocol.receipts import Receipt
from target_lakehouse_delta.delta.metadata import Metadata, Txn, describe_source, pack_source
from target_lakehouse_delta.delta.request import Load
from target_lakehouse_delta.delta.table import Table


def check(load: Load, receipt: Receipt) -> Load:
    """Refuse another source than the table's, unless the settings allow it, and record the receipt's."""
    stored = load.table.metadata
    if is_new := is_new_source(stored, receipt):
        if not load.settings.allow_new_source:
            raise _refusal(load.table, receipt)
        load = replace(load, soft_delete_keys=())  # a snapshot keeps no row of the old source as a soft delete
    if receipt.source_ids or is_new:
        load = load.with_updates(stored.replace_source_ids(receipt.source_ids))
    return load.with_updates(pack_source(receipt.origin, receipt.source))


def is_new_source(stored: Metadata, receipt: Receipt) -> bool:
    """Where the table and the receipt both have source ids, those decide. Else the origin and the name do."""
    if (is_same := stored.shares_source_id(receipt.source_ids)) is not None:
        return not is_same
    names = (pack_source(origin, receipt.source) for origin in _spellings(receipt.origin))
    return stored.get(Txn.SOURCE) is not None and not any(map(stored.has, names))


def _spellings(origin: str | None) -> list[str | None]:
    host, slash, rest = (origin or "").partition("/")
    aliases = LOOPBACK_NAMES if canonical_host(host) == "localhost" else ()
    return [origin, *(alias + slash + rest for alias in aliases)]


def _refusal(table: Table, receipt: Receipt) -> ConnectorError:
    stored = next((commit.source for commit in islice(table.history(), 20) if commit.source), "another source")
    read = describe_source(receipt.origin, receipt.source)
    if stored in (describe_source(origin, receipt.source) for origin in _spellings(receipt.origin)):
        read = "a source of the same name on another server, port, path or tenant"
    return ConnectorError(
        f"{table.path} holds {stored}, but this run read {read}.",
        "Give the stream another table under streams, or, if the source has only moved, set allow_new_source: true "
        "there for one run.",
        kind=ErrorKind.CONFIGURATION,
    )
