"""Which source a table holds, so that another one's rows cannot replace or join its own."""

from itertools import count, takewhile, zip_longest

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, canonical_host
from lakehouse_kit.hosts import LOOPBACK_NAMES
from lakehouse_kit.protocol.receipts import Receipt
from target_lakehouse_delta.delta.table import Table, digest_mark

_NO_ID = 0


def describe_source(receipt: Receipt) -> str:
    return " at ".join(filter(None, (repr(receipt.source), receipt.origin)))


def claim(table: Table, receipt: Receipt, *, allow_new_source: bool) -> tuple[dict[str, int], bool]:
    """The marks that record the receipt's source, and whether it is new. Raise if a new one is not allowed.

    Where the table and the receipt both have source ids, those decide. Else the origin and the source's name do.
    """
    ids = [1 + digest_mark(one) for one in receipt.source_ids]
    stored_ids = list(takewhile(bool, (table.mark(f"source.id.{at}") for at in count())))
    name, stored_name = digest_mark((receipt.origin, receipt.source)), table.mark("source")
    if ids and stored_ids:
        is_new = set(ids).isdisjoint(stored_ids)
    else:
        is_new = stored_name not in (None, *(digest_mark((one, receipt.source)) for one in _spellings(receipt.origin)))
    if is_new and not allow_new_source:
        raise _refusal(table, receipt)
    pairs = zip_longest(ids, stored_ids, fillvalue=_NO_ID) if ids or is_new else ()
    marks = {f"source.id.{at}": new for at, (new, old) in enumerate(pairs) if new != old}
    return marks | ({"source": name} if name != stored_name else {}), is_new


def _spellings(origin: str | None) -> list[str | None]:
    host, slash, rest = (origin or "").partition("/")
    aliases = LOOPBACK_NAMES if canonical_host(host) == "localhost" else ()
    return [origin, *(alias + slash + rest for alias in aliases)]


def _refusal(table: Table, receipt: Receipt) -> ConnectorError:
    notes = (entry.get("lakehouse.source") for entry in table.history(limit=20))
    stored, read = next(filter(None, notes), "another source"), describe_source(receipt)
    if stored in (describe_source(replace(receipt, origin=one)) for one in _spellings(receipt.origin)):
        read = "a source of the same name on another server, port, path or tenant"
    return ConnectorError(
        f"{table.path} holds {stored}, but this run read {read}.",
        "Give the stream another table under streams, or, if the source has only moved, set allow_new_source: true "
        "there for one run.",
    )
