"""Which rows have been read, and what the API says there are."""

from collections.abc import Callable, Hashable, Sequence
from hashlib import blake2b
from typing import Any

import msgspec

from lakehouse_kit import ConnectorError, Record, excerpt

Identity = Hashable
Versions = dict[Identity, Any]  # by key

_encode = msgspec.json.Encoder(decimal_format="number", order="deterministic").encode


class SeenRows:
    """A row is known by its keys. Without keys it is known by its content, and equal rows may both be real."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys
        self.rows = 0
        self.repeats = 0
        #: A count that may be of the first page alone. It proves nothing, unless no other row follows.
        self.vague_total: int | None = None
        self._seen: set[Identity] = set()
        self._contents: dict[Identity, int] = {}
        self._totals: list[int] = []

    def identify(self, records: list[Record]) -> list[Identity]:
        if not self.keys:
            return [digest(record) for record in records]
        return key_identities(records, self.keys)

    def knows(self, identity: Identity) -> bool:
        return identity in self._seen

    def admit(self, records: list[Record], identities: list[Identity], overlap: int | None) -> list[Record]:
        """Count and return the records that are new.

        `overlap` is how many leading rows are known to repeat, or None if rows have moved and any may.
        """
        if self.keys:
            unique = self._unique(records, identities)
            if self.total is None:  # with a total, a dropped record shows as a shortfall
                self._refuse_reused_keys(unique, unchecked=identities[:overlap])
            fresh = [record for identity, record in unique.items() if identity not in self._seen]
        elif overlap is not None:
            fresh = records[overlap:]
        else:
            fresh = [record for record, identity in zip(records, identities, strict=True) if not self.knows(identity)]
            if len(fresh) < len(records) and self.has_twins:
                raise ConnectorError(
                    "rows moved between pages, and some rows are equal, so a repeat cannot be told from a twin.",
                    "Set primary_keys, or run again when the API is quiet.",
                )
        if overlap is not None:
            self.repeats += len(records[overlap:]) - len(fresh)
        self._seen.update(identities)
        self.rows += len(fresh)
        return fresh

    def _unique(self, records: list[Record], identities: list[Identity]) -> dict[Identity, Record]:
        unique = dict(zip(identities, records, strict=True))
        if len(unique) < len(records):
            for identity, record in zip(identities, records, strict=True):
                if unique[identity] != record:
                    raise ConnectorError(
                        f"two different records on one page have {self._key_of(record)}.",
                        "Set primary_keys to fields that are unique, or remove it.",
                    )
        return unique

    def _refuse_reused_keys(self, records: dict[Identity, Record], unchecked: list[Identity]) -> None:
        for identity, record in records.items():
            content = hash(_encode(record))
            if self._contents.setdefault(identity, content) != content and identity not in unchecked:
                raise ConnectorError(
                    f"two different records have {self._key_of(record)}.",
                    "Set primary_keys to fields that are unique, or ask in params for an order that updates do not "
                    "change.",
                )

    def _key_of(self, record: Record) -> str:
        return excerpt(", ".join(f"{key}={record[key]}" for key in self.keys))

    @property
    def has_twins(self) -> bool:
        return self.rows > len(self._seen)

    def note_total(self, total: int) -> None:
        if total != self.total:
            self._totals.append(total)

    @property
    def total(self) -> int | None:
        """The API's latest count."""
        return self._totals[-1] if self._totals else None

    @property
    def least_total(self) -> int | None:
        """No more rows than this were there throughout the run."""
        return min(self._totals, default=None)

    @property
    def is_short(self) -> bool:
        return self.rows < (self.least_total or 0)

    @property
    def has_all(self) -> bool:
        return self.total is not None and self.rows >= self.total

    @property
    def has_too_many(self) -> bool:
        """More rows came than the API ever counted, although its count never moved."""
        return len(self._totals) == 1 and self.rows > self._totals[0]

    @property
    def source_rows(self) -> int | None:
        """The rows that were read, if that is one of the API's counts. A list that changed may match none."""
        return self.rows if self.rows in (*self._totals, self.vague_total) else None


class SeenVersions(SeenRows):
    """For an incremental read. A record that was updated is a new row, since the update may have moved it."""

    def __init__(self, keys: Sequence[str], version: Callable[[Record], Any], sent: Versions) -> None:
        """`sent` are the rows of the run's earlier walks, which are counted but not returned again."""
        super().__init__(keys)
        self.versions: Versions = {}
        self._version = version
        self._sent = sent

    def identify(self, records: list[Record]) -> list[Identity]:
        return list(zip(key_identities(records, self.keys), map(self._version, records), strict=True))

    def knows(self, identity: Any) -> bool:
        key, version = identity
        return key in self.versions and self.versions[key] == version

    def admit(self, records: list[Record], identities: list[Any], overlap: int | None) -> list[Record]:
        self._unique(records, [key for key, _ in identities])
        fresh = []
        for at, (key, version) in enumerate(identities):
            if _is_news(key, version, self.versions):
                self.versions[key] = version
                self.rows += 1
                if _is_news(key, version, self._sent):
                    fresh.append(records[at])
            elif overlap is not None and at >= overlap:
                self.repeats += 1
        return fresh

    @property
    def source_rows(self) -> int | None:
        """A record that came in two versions is two rows, and so may stand in for one that the count includes."""
        return super().source_rows if self.rows == len(self.versions) else None

    @property
    def has_moved(self) -> bool:
        return bool(self.repeats) or self.rows > len(self.versions)

    @property
    def is_short(self) -> bool:
        """A repeat stands for a record that an update moved out of the way. Another pass fetches it."""
        return self.rows + self.repeats < (self.least_total or 0)


def _is_news(key: Identity, version: Any, known: Versions) -> bool:
    """A page that was fetched early may hold an older version, which must not replace the newer."""
    if key not in known:
        return True
    old = known[key]
    return bool(version != old and (version is None or old is None or version > old))


def digest(value: object) -> bytes:
    return blake2b(_encode(value), digest_size=14).digest()


def key_identities(records: list[Record], keys: Sequence[str]) -> list[Identity]:
    columns = [[record.get(key) for record in records] for key in keys]
    for key, column in zip(keys, columns, strict=True):
        if None in column:
            fields = excerpt(", ".join(records[column.index(None)]))
            raise ConnectorError(f"a record has no value for the key {key!r}; it has {fields}.", "Check primary_keys.")
    values = columns[0] if len(columns) == 1 else zip(*columns, strict=True)
    return [value if type(value) is int else digest(value) for value in values]
