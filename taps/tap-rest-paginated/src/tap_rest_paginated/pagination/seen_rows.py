"""Remembers what a read has seen, and lets only new rows through. It is too large to copy, so it is mutable."""

from collections.abc import Callable, Hashable, Sequence
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind, Record, excerpt
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.pagination.state import FetchedPage, PagingState, RowCounts

Identity = Hashable
Versions = dict[Identity, Any]  # by key

_encode = msgspec.json.Encoder(decimal_format="number", order="deterministic").encode


class SeenRows:
    """Identifies a row by its keys, or else by its content. Without keys, two identical rows may both be real."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys
        self.calls: set[Call] = set()
        self._identities: set[Identity] = set()
        self._contents: dict[Identity, int] = {}  # the hash of each key's row
        # Without keys, only a row's position shows whether it was fetched before.
        self._page_hashes: set[int] = set()
        self._last_row: Identity | None = None
        self._pushed = 0  # coming rows that may be old ones, which inserts have pushed onward
        self._is_behind = False  # the latest page ended among old rows, so the next cannot just follow on

    def __contains__(self, identity: Identity) -> bool:
        return identity in self._identities

    def identify(self, rows: list[Record], records: list[Record]) -> list[Identity]:
        """Without keys the API's own records are hashed, since mapped columns might make two of them look the same."""
        return key_identities(rows, self.keys) if self.keys else list(map(digest, records))

    def admit(self, state: PagingState, fetched: FetchedPage, *, has_shifted: bool) -> tuple[PagingState, list[Record]]:
        """Return the page's new rows, and the state with them counted. If rows have shifted, any may be an old one."""
        overlap = None if has_shifted else self._overlap(state, fetched)
        self.calls.add(fetched.request.call)
        if fetched.rows:
            self._is_behind = overlap is None and fetched.identities[-1] in self
        self._last_row = fetched.identities[-1] if fetched.rows and not self._is_behind else None
        counts, new = self._add(state.counts_with_total(fetched.page), fetched, overlap)
        return replace(state, counts=counts), new

    def _overlap(self, state: PagingState, fetched: FetchedPage) -> int | None:
        """Return how many leading rows repeat by design, or None if the list has shifted or the page came before."""
        identities, overlap = fetched.identities, fetched.request.overlap
        total, known = fetched.page.total, state.counts.total
        if self.keys or not identities:
            return overlap
        if state.pages and total is not None and total != known:
            self._pushed = max(1, self._pushed + (0 if known is None else total - known))
        if self._pushed:
            self._pushed = max(0, self._pushed - len(identities))
            return None
        if self._is_behind and not overlap:
            return None
        # The hash is the same for a page in another order or, if its rows have ids, with fresh fields.
        page_hash = hash(fetched.page.ids or tuple(sorted(map(hash, identities))))
        if page_hash in self._page_hashes and len(identities) > overlap:
            if not state.is_count_reached:
                raise state.loop_error()
            return None
        self._page_hashes.add(page_hash)
        return None if overlap and identities[0] != self._last_row else overlap

    def _add(self, counts: RowCounts, fetched: FetchedPage, overlap: int | None) -> tuple[RowCounts, list[Record]]:
        seen, rows, identities = self._identities, fetched.rows, fetched.identities
        if self.keys:
            unique = self._unique(rows, identities)
            if counts.total is None:  # with a total, a dropped record shows as a shortfall
                self._refuse_reused_keys(unique, unchecked=identities[:overlap])
            new = [row for identity, row in unique.items() if identity not in seen]
        elif overlap is not None:
            new = rows[overlap:]
        else:
            new = [row for row, identity in zip(rows, identities, strict=True) if identity not in seen]
            if len(new) < len(rows) and counts.identical:
                raise ConnectorError(
                    "rows moved between pages, and a row fetched twice cannot be told from two identical rows.",
                    "Set primary_keys, or run again when the API is quiet.",
                    kind=ErrorKind.INCOMPLETE,
                )
        seen.update(identities)
        duplicates = counts.duplicates + (0 if overlap is None else len(rows[overlap:]) - len(new))
        count = counts.rows + len(new)
        return replace(counts, rows=count, duplicates=duplicates, identical=max(0, count - len(seen))), new

    def _unique(self, rows: list[Record], identities: list[Identity]) -> dict[Identity, Record]:
        unique = dict(zip(identities, rows, strict=True))
        for identity, row in zip(identities, rows, strict=True) if len(unique) < len(rows) else ():
            if unique[identity] != row:
                cause = f"two different records on one page have {self._key_of(row)}."
                raise ConnectorError(
                    cause, "Set primary_keys to fields that are unique, or remove it.", kind=ErrorKind.DATA_REJECTED
                )
        return unique

    def _refuse_reused_keys(self, rows: dict[Identity, Record], unchecked: list[Identity]) -> None:
        for identity, row in rows.items():
            content = hash(_encode(row))
            if self._contents.setdefault(identity, content) != content and identity not in unchecked:
                raise ConnectorError(
                    f"two different records have {self._key_of(row)}.",
                    "Set primary_keys to fields that are unique, or ask in params for an order that updates do not "
                    "change.",
                    kind=ErrorKind.DATA_REJECTED,
                )

    def _key_of(self, row: Record) -> str:
        return excerpt(", ".join(f"{key}={row[key]}" for key in self.keys))


class SeenVersions(SeenRows):
    """Serves an incremental read. It takes each version of a record for a new row: the update may have moved it."""

    def __init__(self, keys: Sequence[str], version: Callable[[Record], Any], sent: Versions) -> None:
        """`sent` are the rows of the run's earlier lists, which are counted but not returned again."""
        super().__init__(keys)
        self.versions: Versions = {}
        self._version = version
        self._sent = sent

    def __contains__(self, identity: Any) -> bool:
        key, version = identity
        return key in self.versions and self.versions[key] == version

    def identify(self, rows: list[Record], records: list[Record]) -> list[Identity]:
        return list(zip(key_identities(rows, self.keys), map(self._version, rows), strict=True))

    def _add(self, counts: RowCounts, fetched: FetchedPage, overlap: int | None) -> tuple[RowCounts, list[Record]]:
        self._unique(fetched.rows, [key for key, _ in fetched.identities])
        new, count, duplicates = [], counts.rows, counts.duplicates
        for at, (key, version) in enumerate(fetched.identities):
            if _is_newer(key, version, self.versions):
                self.versions[key] = version
                count += 1
                if _is_newer(key, version, self._sent):
                    new.append(fetched.rows[at])
            elif overlap is not None and at >= overlap:
                duplicates += 1  # it stands where an update has moved another row away
        updates = count - len(self.versions)
        return replace(counts, rows=count, duplicates=duplicates, displaced=duplicates, updates=updates), new


def _is_newer(key: Identity, version: Any, known: Versions) -> bool:
    """A prefetched page may hold an older version, which must not replace the newer."""
    if key not in known:
        return True
    old = known[key]
    return bool(version != old and (version is None or old is None or version > old))


def key_identities(rows: list[Record], keys: Sequence[str]) -> list[Identity]:
    columns = [[row.get(key) for row in rows] for key in keys]
    for key, column in zip(keys, columns, strict=True):
        if None in column:
            fields = excerpt(", ".join(rows[column.index(None)]))
            raise ConnectorError(
                f"a record has no value for the key {key!r}; it has {fields}.",
                "Check primary_keys.",
                kind=ErrorKind.DATA_REJECTED,
            )
    values = columns[0] if len(columns) == 1 else zip(*columns, strict=True)
    # A short text takes hardly more memory than its hash would.
    return [one if type(one) is int or (type(one) is str and len(one) <= 14) else digest(one) for one in values]


def digest(value: object) -> bytes:
    return blake2b(_encode(value), digest_size=14).digest()
