"""Parses a block of records into Arrow columns, with the fastest of three parsers that can take it.

Arrow's reader takes flat records. msgspec takes any that are as their SCHEMA says, also with nested values
and long numbers. The rest go record by record, which also finds what is invalid and why.
"""

import functools
import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

import msgspec
import pyarrow as pa
from msgspec import Raw

from lakehouse_kit import ConnectorError
from lakehouse_kit.protocol.schema_inference import MAX_FIELDS
from target_lakehouse_delta.arrow import loose_json, values
from target_lakehouse_delta.arrow.flat import FlatReader
from target_lakehouse_delta.arrow.schemas import Column
from target_lakehouse_delta.arrow.values import Problems

_SIMPLE: dict[frozenset[str], type] = {
    frozenset({"string"}): str,
    frozenset({"integer"}): int,
    frozenset({"boolean"}): bool,
}
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), bool: pa.bool_()}
_MEMBERS = msgspec.json.Decoder(dict[str, Raw])


class Records(msgspec.Struct, frozen=True):
    """Records as JSON, one per line."""

    data: bytes
    lines: Sequence[int]  # where each stood in the input
    times: list[bytes] | None = None  # the JSON text of each `time_extracted`
    file: str | None = None  # the BATCH file that `lines` count in

    def __len__(self) -> int:
        return len(self.lines)

    def texts(self) -> list[bytes]:
        return self.data.split(b"\n") if self.lines else []

    def only(self, rows: Sequence[int], texts: list[bytes]) -> "Records":
        """These rows, with `texts` as their JSON."""
        times = self.times and [self.times[row] for row in rows]
        return Records(b"\n".join(texts), [self.lines[row] for row in rows], times, self.file)

    @staticmethod
    def join(parts: Sequence["Records"]) -> "Records":
        lines: list[int] = functools.reduce(operator.iadd, (part.lines for part in parts), [])
        times = [time for part in parts for time in part.times or ()]
        return Records(b"\n".join([part.data for part in parts]), lines, times or None, parts[0].file)


class Prepared(Protocol):
    """Rows that are already half way to Arrow. Their JSON is made only if something needs it."""

    def __len__(self) -> int: ...

    def parse(self, parser: "BlockParser") -> "Parsed | None": ...

    def as_records(self) -> Records: ...


class Invalid(msgspec.Struct, frozen=True):
    column: str | None
    reason: str


class Parsed(msgspec.Struct, frozen=True):
    """`columns` means nothing while there are invalid rows: parse the block again without them."""

    columns: dict[str, pa.Array]
    invalid: dict[int, Invalid]

    def add(self, name: str, result: tuple[pa.Array, Problems]) -> None:
        self.columns[name], problems = result
        for row, reason in problems.items():
            self.invalid.setdefault(row, Invalid(name, reason))


class BlockParser:
    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = {column.name: column for column in columns}
        self._simple = {column.name: _simple_type(column) for column in columns}
        check_width(len(columns))
        self.flat = FlatReader.of(columns)
        self._decoder = self._row_decoder()

    def column(self, name: str) -> Column:
        """The declared column, or one that takes its type from its values."""
        return self.columns.get(name) or Column(name)

    def parse(self, records: Records) -> Parsed:
        if self.flat and (columns := self.flat.read_records(records.data, len(records))):
            return Parsed(columns, {})
        with suppress(ValueError, OverflowError, RecursionError):
            rows = self._decoder.decode_lines(records.data) if self._decoder else []
            if len(rows) == len(records):
                return self._parse_rows(rows)
        return self._parse_each(records.texts())

    def _parse_rows(self, rows: list[Any]) -> Parsed:
        parsed = Parsed({}, {})
        for number, (name, column) in enumerate(self.columns.items()):
            items, simple = list(map(operator.attrgetter(f"f{number}"), rows)), self._simple[name]
            if simple is None:
                parsed.add(name, values.from_tokens(column, items))
            else:
                array = pa.array(items, _ARROW_TYPES[simple], from_pandas=False)
                parsed.add(name, values.from_strings(column, array) if simple is str else (array, {}))
        return parsed

    def _row_decoder(self) -> msgspec.json.Decoder[Any] | None:
        fields: list[tuple[str, Any, Any]] = []
        for number, column in enumerate(self.columns.values()):
            simple: Any = self._simple[column.name]
            if simple is None:
                fields.append((f"f{number}", Raw, Raw()))
            else:
                kind = simple | None if "null" in column.types else simple
                fields.append((f"f{number}", kind, msgspec.NODEFAULT if column.required else None))
        names = {f"f{number}": name for number, name in enumerate(self.columns)}
        try:
            row = msgspec.defstruct("Row", fields, rename=names, kw_only=True, forbid_unknown_fields=True, gc=False)
        except ValueError:  # a name with a quote or a control character
            return None
        return msgspec.json.Decoder(row)

    def _parse_each(self, texts: list[bytes]) -> Parsed:
        parsed, rows = Parsed({}, {}), []
        for at, text in enumerate(texts):
            members = _members(text)
            if isinstance(members, Invalid):
                parsed.invalid[at] = members
            rows.append({} if isinstance(members, Invalid) else members)
        shapes = dict.fromkeys(map(tuple, rows))
        names = dict.fromkeys([*self.columns, *(name for shape in shapes for name in shape)])
        check_width(len(names))
        for name in names:
            parsed.add(name, values.from_tokens(self.column(name), [row.get(name, b"") for row in rows]))
        return parsed


def check_width(columns: int) -> None:
    if columns > MAX_FIELDS:
        raise ConnectorError(
            f"it has more than {MAX_FIELDS:,} columns, which is the limit.", "Leave some out with stream_maps."
        )


def _simple_type(column: Column) -> type | None:
    """The Python type that msgspec can check all of the column's rules with, if there is one."""
    return None if column.rules else _SIMPLE.get(column.types - {"null"})


def _members(text: bytes) -> dict[str, Any] | Invalid:
    with suppress(ValueError, RecursionError):
        text.decode()
        return _MEMBERS.decode(text)
    try:
        members = loose_json.members(text)
    except RecursionError:
        return Invalid(None, f"nests deeper than {values.MAX_NESTING} levels, which is the limit")
    except ValueError:
        return Invalid(None, "is not a JSON object")
    for name, token in members.items():
        if not loose_json.is_unicode([name, loose_json.loads(token)]):
            return Invalid(name.encode(errors="replace").decode(), "holds text that is not valid Unicode")
    return members
