"""Reads CSV as programs and people write it. Where a text can be read in two ways, it raises instead of guessing."""

import codecs
import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from lakehouse_kit.errors import ConnectorError, ErrorKind
from lakehouse_kit.protocol.messages import Record
from lakehouse_kit.protocol.schema_inference import MAX_FIELDS

DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 10
_KNOWN_HEADERS = 16
_SEP_LINE = re.compile(rb'"?sep=([ -~\t])"?[,;\t]*\s*', re.IGNORECASE)  # Excel's way to name the delimiter
_VALUE = re.compile(
    r"[-+$€£]?[.,]?\d[-+\d.,:/TZ ]*%?|true|false|\S+@\S+\.\w+|https?://\S+|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"\d+")
_OTHER_COMMA = re.compile(r"(?<!\d),|,(?!\d)")  # than a decimal comma


class CsvError(ConnectorError):
    """Why a text gives no table. It quotes nothing from the text, which may hold hidden fields."""

    kind = ErrorKind.DATA_REJECTED


class TruncatedCsvError(CsvError):
    """The text ends in the middle of a row."""


class CsvTable(NamedTuple):
    names: Sequence[str]
    rows: list[list[str]]  # each has one value for each name
    header: Sequence[str] = ()  # as it was written


class _Layout(NamedTuple):
    delimiter: str
    names: Sequence[str]
    header: list[str]


@dataclass(frozen=True)
class CsvReader:
    """Reads any number of texts with the same options. The two `_setting` fields are for the remedies."""

    delimiter: str | None = None  # detected in each text if unset
    columns: Sequence[str] = ()
    has_header: bool | None = None  # if unset, it has one unless there are `columns`
    skip_lines: int = 0
    columns_setting: str = "csv_columns"
    header_setting: str = "csv_header"
    #: By a header line that has been read, if that line alone says how to read the rest.
    _layouts: dict[bytes, _Layout] = field(default_factory=dict, init=False, compare=False)

    def __post_init__(self) -> None:
        csv.field_size_limit(2**31 - 1)
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            remedy = 'For a tab, write "\\t" in double quotes.'
            raise ConnectorError("Setting 'csv_delimiter' must be one character, and no quote or line break.", remedy)
        if len(set(self.columns)) < len(self.columns):
            raise ConnectorError(f"Setting {self.columns_setting!r} has a name twice.", "Rename one.")
        if self.has_header is False and not self.columns:
            cause = f"With {self.header_setting}: false, the columns have no names."
            raise ConnectorError(cause, f"Set {self.columns_setting}.")

    def read(self, utf8: bytes, max_rows: int | None = None) -> CsvTable:
        """Return the names and the rows, without those that have no value. It stops early once past `max_rows`."""
        first_line = utf8[: utf8.find(b"\n") + 1]
        layout = self._layouts.get(first_line)
        if layout and (table := _split(utf8[len(first_line) :], layout, max_rows)):
            return table
        if b"\0" in utf8[:4]:  # it might pass for UTF-8, with a NUL beside each letter
            remedy = "If it is text, set encoding to its charset, such as utf-16."
            raise CsvError("it starts like UTF-16, or like a compressed or other binary file.", remedy)
        lines = utf8.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
        start, delimiter = self.skip_lines, self.delimiter
        if lines and (declared := _SEP_LINE.fullmatch(lines[0])):
            start, delimiter = start + 1, delimiter or declared[1].decode()
        if start > len(lines):
            raise TruncatedCsvError("it has fewer lines than are to be skipped.", "Check csv_skip_lines.")
        del lines[:start]
        try:
            first = next((line for line in lines if not line.isspace()), b"")
            delimiter = delimiter or self._detect_delimiter(first, lines)
            # A header such as `id, name` shows that the space after each delimiter is no part of a value.
            is_padded = 0 < first.count(delimiter.encode()) == first.count(f"{delimiter} ".encode())
            text = _Lines(lines, start, delimiter, is_padded and (self.has_header or not self.columns))
            rows = text.rows(max_rows and max_rows + 2)
        except UnicodeDecodeError as error:
            number = start + lines.index(error.object) + 1
            if error.reason == "unexpected end of data":
                raise TruncatedCsvError(f"line {number:,} ends in the middle of a character.") from None
            remedy = "Set encoding to its charset, such as cp1252."
            raise CsvError(f"line {number:,} is not UTF-8.", remedy) from None
        if not rows:
            return CsvTable(self.columns, [])
        if len(rows[0]) > MAX_FIELDS:
            raise CsvError(f"it has more than {MAX_FIELDS:,} columns, which is the limit.")
        names, header = self._names(rows)
        if header:
            del rows[0]
            if not (start or layout) and first_line.endswith(lines[0]):
                self._remember(first_line, _Layout(text.delimiter, names, header))
        if set(map(len, rows)) - {len(names)}:
            self._trim(rows, len(names), text, first=int(bool(header)))
        if header and len(names) > 1 and (header := header[: len(names)]) in rows:  # files that were joined
            rows = [row for row in rows if row != header]
        return CsvTable(names, rows, header or ())

    def _remember(self, line: bytes, layout: _Layout) -> None:
        """Keep the layout of a header line, unless the rows below had a part in finding it."""
        is_sure = self.delimiter or sum(ord(one) in line for one in DELIMITERS) == 1
        is_whole = line.decode("utf-8-sig").rstrip("\r\n").split(layout.delimiter) == layout.header
        has_numbers = not (self.has_header or self.columns) and _header(tuple(layout.header))[2]
        if is_sure and is_whole and not has_numbers and len(layout.header) == len(layout.names) > 1:
            if len(self._layouts) >= _KNOWN_HEADERS:
                self._layouts.clear()
            self._layouts[line] = layout

    def _detect_delimiter(self, first: bytes, lines: list[bytes]) -> str:
        """Return the only delimiter that gives the first rows the same number of fields."""
        present = [one for one in DELIMITERS if ord(one) in first]
        if len(self.columns) == 1:
            return ","
        if len(present) == 1 and b'"' not in first:
            return present[0]
        widths = {one: _first_widths(lines, one) for one in present}
        splitting = [one for one in present if max(widths[one][:1], default=0) > 1]
        if not splitting:
            self._refuse_title(lines)
            return ","
        fitting = [one for one in splitting if set(widths[one]) == {len(self.columns) or widths[one][0]}]
        if len(fitting) < 2:  # with none, the check of the rows names the line
            return fitting[0] if fitting else max(splitting, key=lambda one: widths[one][0])
        # With no header, the other character is only in values, unless each comma may be a decimal comma.
        if fitting == [",", "|"] or (fitting[0] == "," and self.columns and _OTHER_COMMA.search(first.decode())):
            return ","
        raise CsvError(f"its delimiter may be {fitting[0]!r} or {fitting[1]!r}.", "Set csv_delimiter.")

    def _refuse_title(self, lines: list[bytes]) -> None:
        if not self.columns and any(max(_first_widths(lines, one)[1:], default=0) > 1 for one in DELIMITERS):
            raise CsvError(
                "its first line has one field, and later lines have more.",
                "If lines come before the header, set csv_skip_lines. If it has one column, set csv_delimiter.",
            )

    def _names(self, rows: list[list[str]]) -> tuple[Sequence[str], list[str] | None]:
        """Return the columns' names, and the first row if it is a header."""
        first = rows[0]
        if self.columns and self.has_header is not None:
            return self.columns, first if self.has_header else None
        if self.columns:  # a header that it has after all says in which order they are
            by_lower = {name.lower(): name for name in self.columns}
            cells = [cell.lower() for cell in _cells(first)]
            if len(cells) == len(self.columns) and set(cells) == by_lower.keys():
                return (self.columns if len(by_lower) < len(cells) else [by_lower[cell] for cell in cells]), first
            return self.columns, None
        names, problem, numbered = _header(tuple(first))
        if not (problem or self.has_header) and len(rows) > 1:
            second = rows[1]
            # `S-1` above `S-2` is a value, while `line1` above `Main Street 5` is a name.
            if any(at < len(second) and _DIGITS.sub("0", second[at]) == form for at, form in numbered):
                problem = "is like the line after it"
        if problem and not self.has_header:
            raise CsvError(
                f"its first line {problem}, so it may be no header.",
                f"If it has none, set {self.columns_setting}. If that line is the header, set {self.header_setting}: "
                "true. If the header comes later, set csv_skip_lines.",
            )
        return names, first

    def _trim(self, rows: list[list[str]], width: int, text: "_Lines", first: int) -> None:
        """Remove the empty fields past the last column, and raise for a row of any other width."""
        for at, row in enumerate(rows):
            if len(row) < width or any(map(str.strip, row[width:])):
                fields = f"{len(row):,} field{'s' * (len(row) > 1)}"
                cause = f"line {text.number_of(first + at):,} has {fields} for {width:,} column{'s' * (width > 1)}."
                if len(row) < width and row is rows[-1] and (first or at) and not text.is_terminated:
                    raise TruncatedCsvError(cause)
                if first and not at and len(row) > width:
                    remedy = "If lines come before the header, set csv_skip_lines. Otherwise check csv_delimiter."
                    raise CsvError(cause, remedy)
                remedy = "Correct that line at the source, or check csv_delimiter, csv_skip_lines and"
                raise CsvError(cause, f"{remedy} {self.columns_setting}.")
            del row[width:]


class _Lines(NamedTuple):
    lines: list[bytes]
    skipped: int
    delimiter: str
    is_padded: bool

    @property
    def is_terminated(self) -> bool:
        return self.lines[-1].endswith((b"\n", b"\r"))

    def rows(self, limit: int | None) -> list[list[str]]:
        reader = self._reader()
        try:
            return list(islice(_with_values(reader), limit))
        except csv.Error as error:
            if "unexpected end" in str(error):
                raise TruncatedCsvError("it ends inside a quoted value.") from None
            cause = f"line {self.skipped + reader.line_num:,} has text after a closing quote."
            raise CsvError(cause, "Check csv_delimiter. A quote inside a quoted value must be doubled.") from None

    def number_of(self, row: int) -> int:
        """Return the number of the line on which a row ends."""
        reader = self._reader()
        next(islice(_with_values(reader), row, None))
        return self.skipped + int(reader.line_num)

    def _reader(self) -> Any:
        lines = map(bytes.decode, self.lines)
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.is_padded, strict=True)


def _split(utf8: bytes, layout: _Layout, max_rows: int | None) -> CsvTable | None:
    """Return the table if its lines need only to be split, which is the usual case and several times as fast."""
    try:
        text = utf8.decode()
    except UnicodeDecodeError:
        return None
    delimiter, names, header = layout
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    if '"' in text or "\r" in text or (max_rows and len(text) > max_rows):
        return None
    rows, width = [], len(names)
    for line in text.removesuffix("\n").split("\n"):
        row = line.split(delimiter, width)
        if len(row) != width or len(line) < width or row == header:
            return None
        rows.append(row)
    return CsvTable(names, rows, header)


def _with_values(rows: Iterator[list[str]]) -> Iterator[list[str]]:
    return (row for row in filter(any, rows) if len(row) > 1 or not row[0].isspace())


def _first_widths(lines: list[bytes], delimiter: str) -> list[int]:
    widths = []
    with suppress(csv.Error):
        reader = csv.reader(map(bytes.decode, lines), delimiter=delimiter, strict=True)
        for row in islice(_with_values(reader), _SAMPLE_ROWS):
            widths.append(len(row))
    return widths


def _cells(row: Sequence[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


@lru_cache(16)  # each page or event of a source has the same
def _header(row: tuple[str, ...]) -> tuple[list[str], str | None, list[tuple[int, str]]]:
    """Return the names, why they may be none, and the place and the form of each that has a number in it."""
    cells, problem = _cells(row), None
    if any(map(_VALUE.fullmatch, cells)):
        problem = "has a value such as a number or a time"
    elif len(set(cells)) < len(cells) or "" in cells[1:]:  # pandas and R give their index column no name
        problem = "has an empty name, or one twice"
    numbered = [(at, form) for at, cell in enumerate(cells) if (form := _DIGITS.sub("0", cell)) != cell or "0" in cell]
    return unique_names(cells), problem, numbered


def named_rows(names: Sequence[str], rows: list[list[Any]], *, empty_is_null: bool = False) -> list[Record]:
    """Make a record of each row, which must have one value for each name."""
    return _record_builder(len(names), empty_is_null)(rows, *names) if rows else []


@lru_cache(64)
def _record_builder(width: int, empty_is_null: bool) -> Callable[..., list[Record]]:
    """A dict display takes half the time of `dict(zip(names, row))`. The names are arguments, and never code."""
    names, values = (", ".join(f"{letter}{at}" for at in range(width)) for letter in "nv")
    members = ", ".join(f"n{at}: v{at}{' or None' * empty_is_null}" for at in range(width))
    builder: Callable[..., list[Record]] = eval(f"lambda rows, {names}: [{{{members}}} for [{values}] in rows]")
    return builder


def unique_names(names: Sequence[str]) -> list[str]:
    """Call a column with no name `column_3`, by its place, and a second `total` column `total_2`."""
    given, unique, last = set(names), dict[str, None](), dict[str, int]()
    for at, name in enumerate(names, 1):
        free = base = name or f"column_{at}"
        while free in unique or (free != name and free in given):
            last[base] = last.get(base, 1) + 1
            free = f"{base}_{last[base]}"
        unique[free] = None
    return list(unique)
