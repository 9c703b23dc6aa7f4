"""Enforces `max_memory_mb`: estimates what a response takes once it is parsed, before it is parsed."""

import gc
import re
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any, TypeVar

from lakehouse_kit import ConnectorError, ErrorKind, Record, current_task, json_encoder

T = TypeVar("T")

#: The interpreter, the libraries and the download buffers.
BASE_MB = 85
#: Once this share of the budget is in use, tasks that are ahead of their turn pause, and pages go out in blocks.
SOFT_LIMIT = 0.25
BLOCK_ROWS = 1000

# Bytes on 64-bit CPython. An object has a table for its first five members, and a comma stands for a small value.
_SYNTAX_COSTS = {b"{": 160, b"[": 110, b",": 40, b":": 6, b".": 90, b"e": 90, b"E": 90}
_NOT_SYNTAX = bytes(set(range(256)).difference(b'"', *_SYNTAX_COSTS))
_STRING_COST = 56
_MOST_PER_BYTE = 80  # of any JSON text
_CSV_LINE_COST = 200  # the list of its values, and its record
_XML_ELEMENT_COST = 200  # its name and its text, in the parser's object and in the record
_MEMBER_COST = 32  # of a copied object
_MATCH_COST = 130  # of a JSONPath
_INDEXED_NAME_COST = 400  # of the envelope
_RECORD_COST = 150  # its identity, in the checks for duplicates and gaps
_CHUNK = 1 << 18
_XML_PARENT = re.compile(rb"<[^/<>=]*+(?:=|>[^<]*+<[^/])")
_CACHED_KEY = re.compile(rb'"([ !#-~]{0,32})"\s?:')  # msgspec shares short ASCII keys, through a cache of 512


class MemoryBudget:
    """Counts the memory of all streams and threads. A reservation ends when the response that holds it is freed."""

    def __init__(self, max_memory_mb: int) -> None:
        self.max_memory_mb = max_memory_mb
        self.limit = (max_memory_mb - BASE_MB) << 20
        #: The rows of the latest response outlive it, until the next one's rows replace them.
        self._latest: Reservation | None = None
        #: The sizes of ended reservations. They take no lock, since the collector may end one while it is held.
        self.released = deque[int]()
        self._used = 0
        self._lock = threading.Lock()

    def hold(self, reservation: "Reservation") -> None:
        """Keep the reservation of a parsed response for as long as its rows may be in use."""
        if task := current_task.get():
            task.reservations.append(reservation)
        if not (task and task.is_ahead):
            self._latest = reservation

    def release_latest(self) -> None:
        self._latest = None

    def blocks(self, records: list[Record]) -> Iterator[list[Record]]:
        """Return a page's records, in smaller blocks if memory is short, since sending a block copies it."""
        is_short = len(records) > BLOCK_ROWS and not self.try_take(0, self.limit * SOFT_LIMIT)
        return _in_blocks(records) if is_short else iter([records])

    def try_take(self, size: int, limit: float) -> bool:
        with self._lock:
            while self.released:
                self._used -= self.released.popleft()
            fits = self._used + size <= limit
            self._used += size * fits
        return fits


@dataclass(eq=False)
class Reservation:
    """Estimates and reserves the memory of one response."""

    #: The default is for a response that is not read within the run's budget, such as a token's.
    _budget: MemoryBudget = field(default_factory=lambda: MemoryBudget(1 << 40))
    _call: object = ""
    size: int = 0
    _scratch: int = 0
    _text_size: int = 0
    _copies: int = 0  # how many times the size of a block's JSON it takes to write the block out

    def __del__(self) -> None:
        self._budget.released.append(self.size)

    def add(self, size: int) -> None:
        """Reserve `size` more bytes, or refuse the response."""
        if not self._take(size):
            needed = self.size + size + self._scratch
            others = ", beside the pages that are still held," * (needed <= self._budget.limit)
            raise ConnectorError(
                f"{self._call} answered with a body that needs {needed >> 20:,} MB of memory or more, which{others} "
                f"takes the tap past {self._budget.max_memory_mb:,} MB.",
                "Ask for smaller pages, or raise max_memory_mb.",
                kind=ErrorKind.CONFIGURATION,
            )
        self.size += size

    def _take(self, size: int) -> bool:
        budget, task = self._budget, current_task.get()
        if task and task.is_ahead:
            if budget.try_take(size, budget.limit * SOFT_LIMIT - self._scratch):
                return True
            task.wait_for_turn()
        if budget.try_take(size, budget.limit - self._scratch):
            return True
        gc.collect()  # an exception's traceback may be all that holds an earlier response
        return budget.try_take(size, budget.limit - self._scratch)

    def need_scratch(self, size: int) -> None:
        """Leave room for what the next step needs only briefly, such as writing the records out."""
        self._scratch = size
        self.add(0)

    def add_json(self, text: bytes) -> None:
        """Reserve the values of a JSON text, chunk by chunk, so that the first excess ends the count."""
        if (most := len(text) * _MOST_PER_BYTE) <= self._budget.limit / 32 and not current_task.get():
            self.add(most)  # so small a page is not worth counting, unless many are held at once
            return
        width = _character_width(text)
        self._text_size, self._copies = len(text), 2 if width == 1 else 3
        self.need_scratch((self._copies - 1) * len(text))
        if len(text) <= _CHUNK:  # a quick count will do, which takes the punctuation in strings for syntax
            syntax = text.translate(None, _NOT_SYNTAX + b"eE")
            self.add(_syntax_cost(syntax) + syntax.count(b'"') * _STRING_COST // 2 + len(text) * width)
            return
        in_string, escape = False, b""
        for start in range(0, len(text), _CHUNK):
            chunk = (escape + text[start : start + _CHUNK]).replace(b"\\\\", b"__").replace(b'\\"', b"__")
            escape = b"\\" * chunk.endswith(b"\\")
            parts = chunk.split(b'"')
            outside = b"".join(parts[in_string::2])
            keys = _CACHED_KEY.findall(chunk)
            shared = max(0.0, 1 - len(set(keys)) / 256)
            strings = len(parts) // 2 - shared * len(keys)
            characters = len(chunk) - len(outside) - len(parts) - shared * sum(map(len, keys))
            syntax = outside.replace(b"ue", b"").replace(b"se", b"")  # the e of true and false is no exponent
            self.add(int(_syntax_cost(syntax) + len(outside) / 2 + strings * _STRING_COST + characters * width))
            in_string ^= len(parts) % 2 == 0

    def add_csv(self, text: bytes, delimiters: str) -> int:
        """Reserve the records of a CSV text, and return the most rows that it may have."""
        syntax = text.translate(None, _all_but(f"{delimiters}\r\n"))
        lines = max(syntax.count(b"\n"), syntax.count(b"\r")) + 1
        values = len(syntax) - syntax.count(b"\r\n") + 1
        self._add_text(text, lines * _CSV_LINE_COST + values * (_STRING_COST + _MEMBER_COST))
        return lines

    def add_xml(self, text: bytes) -> None:
        """Reserve the values of an XML text. An element with children or attributes becomes an object, twice."""
        elements, attributes = text.count(b"<") - text.count(b"</"), text.count(b"=")
        parents = len(text) // 7 if len(text) <= _CHUNK else sum(1 for _ in _XML_PARENT.finditer(text))
        self._add_text(text, (elements + attributes) * _XML_ELEMENT_COST + min(parents, elements) * 400)

    def _add_text(self, text: bytes, size: int) -> None:
        width = _character_width(text)
        self._text_size, self._copies = len(text), 2 if width == 1 else 3
        self.need_scratch((self._copies - 1) * len(text))
        self.add(size + len(text) * width)

    def add_names(self, rows: int, names: Sequence[str]) -> None:
        """Count the names that each row has once it is written out, though the response had them only once."""
        self._text_size += rows * (sum(map(len, names)) + 6 * len(names))
        self._copies = self._copies or 2

    def add_envelope(self, node: Any, depth: int = 4) -> None:
        """Reserve the index of the names around the records, which matters only if an object has very many."""
        if isinstance(node, dict) and len(node) > BLOCK_ROWS:
            self.add(len(node) * _INDEXED_NAME_COST)
        elif isinstance(node, dict) and depth and self._text_size > _CHUNK:
            for value in node.values():
                self.add_envelope(value, depth - 1)

    def add_records(self, values: list[Any], *, is_copied: bool) -> None:
        """Reserve what it takes to make a row of each value, and to check the rows for repeats and gaps."""
        largest = self._text_size
        if self._copies * largest > self._budget.limit * SOFT_LIMIT:  # then `blocks` splits the page
            largest = max((sum(map(len, map(json_encoder.encode, block))) for block in _in_blocks(values)), default=0)
        self.need_scratch(max(self._copies * largest, len(values) * _RECORD_COST))
        self.add(len(values) * _RECORD_COST)
        if values and not isinstance(values[0], dict):
            self.add_copies(len(values) * (1 + is_copied), fields=1)
        elif is_copied and values:
            self.add_copies(len(values), fields=len(values[0]))

    def add_copies(self, count: int, fields: int) -> None:
        """Reserve `count` new objects, whose values exist already."""
        self.add(count * (_SYNTAX_COSTS[b"{"] + fields * _MEMBER_COST))

    def collect(self, matches: Iterable[T]) -> list[T]:
        """List the matches of a path, of which there may be as many as the body has values."""
        listed, rest = list[T](), iter(matches)
        while batch := list(islice(rest, 10_000)):
            self.add(len(batch) * _MATCH_COST)
            listed += batch
        return listed


def held_by_task() -> int:
    """Return the memory of the responses that this worker's task has read."""
    task = current_task.get()
    return sum(reservation.size for reservation in task.reservations) if task else 0


def _in_blocks(values: list[T]) -> Iterator[list[T]]:
    return (values[start : start + BLOCK_ROWS] for start in range(0, len(values), BLOCK_ROWS))


@cache
def _all_but(characters: str) -> bytes:
    return bytes(set(range(256)).difference(characters.encode()))


def _syntax_cost(syntax: bytes) -> int:
    return sum(syntax.count(byte) * cost for byte, cost in _SYNTAX_COSTS.items())


def _character_width(text: bytes) -> int:
    """Python stores each character of a string as wide as the string's widest."""
    has_escapes = b"\\" in text and b"\\u" in text
    if text.isascii() and not has_escapes:
        return 1
    starts = (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4", *((b"\\ud", b"\\uD") if has_escapes else ()))
    return 4 if any(start in text for start in starts) else 2
