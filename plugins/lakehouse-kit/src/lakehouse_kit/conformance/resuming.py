"""Checks that a run which resumes from a STATE sends every row that a target had not kept by then."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from lakehouse_kit.conformance.messages import Activation, Row, Schema, State, messages
from lakehouse_kit.conformance.program import Run
from lakehouse_kit.conformance.proofs import receipts_of
from lakehouse_kit.protocol.output_history import HISTORY_KEY
from lakehouse_kit.protocol.receipts import RECEIPT_KEY, Mode, Status

_encode = msgspec.json.Encoder(decimal_format="number", order="sorted").encode
_DIGEST_BYTES = 12
_NOT_BOOKMARKS = {RECEIPT_KEY: None, HISTORY_KEY: None}


class Checkpoint(msgspec.Struct, frozen=True):
    line: int
    state: dict[str, Any]
    #: By stream, how many of its first rows a target keeps if the run dies here.
    kept: Counter[str]


class RowDigests:
    """A run's rows as digests: of the key, and then of the whole row."""

    def __init__(self, run: Run) -> None:
        self.last: Checkpoint | None = None
        self.checkpoints: dict[bytes, Checkpoint] = {}  # by their bookmarks
        self._digests: dict[str, list[bytes]] = {}
        self._keys: dict[str, list[str]] = {}
        self._versions: dict[str, object] = {}  # of each stream's last row
        self._activated: dict[str, int] = {}
        self._snapshots: set[str] = set()
        sent, kept = Counter[str](), Counter[str]()
        for number, message in messages(run):
            if isinstance(message, Schema):
                self._keys[message.stream] = message.key_properties or []
            elif isinstance(message, Row):
                self._digests.setdefault(message.stream, []).append(self._digest(message))
                self._versions[message.stream] = message.version
                sent[message.stream] += 1
            elif isinstance(message, Activation) and sent[message.stream]:
                self._activated[message.stream] = message.version
            elif isinstance(message, State):
                snapshots = {stream: one for stream, one in receipts_of(message).items() if one.mode is Mode.SNAPSHOT}
                # A target throws away the rows of a snapshot that is not complete.
                unsafe = {stream for stream, receipt in snapshots.items() if receipt.status is not Status.COMPLETE}
                self._snapshots |= snapshots.keys() - unsafe
                kept = Counter({stream: (kept if stream in unsafe else sent)[stream] for stream in sent})
                self.last = Checkpoint(number, message.value, kept)
                # Of equal states, the first leaves the most to be sent.
                self.checkpoints.setdefault(_bookmarks(message.value), self.last)

    def has_one_like(self, checkpoint: Checkpoint) -> bool:
        """Whether this run has a checkpoint with the same bookmarks, and at least as much left to be sent."""
        own = self.checkpoints.get(_bookmarks(checkpoint.state))
        return own is not None and own.kept <= checkpoint.kept

    def lost(
        self, earlier: "RowDigests", checkpoint: Checkpoint, resumed: "RowDigests"
    ) -> Iterator[tuple[str, Counter[bytes]]]:
        """By stream, this run's rows that a table lacks after `earlier`, up to its checkpoint, and then `resumed`."""
        for stream, digests in self._digests.items():
            expected = {_key(digest): digest for digest in digests}.values() if self._keys.get(stream) else digests
            kept = 0 if resumed._replaces(earlier, stream) else checkpoint.kept[stream]
            landed = earlier._digests.get(stream, [])[:kept] + resumed._digests.get(stream, [])
            if lost := self._known(stream, expected) - self._known(stream, landed):
                yield stream, lost

    def known_in(self, other: "RowDigests", stream: str) -> Counter[bytes]:
        """Another run's rows, as `lost` names them."""
        return self._known(stream, other._digests.get(stream, []))

    def _known(self, stream: str, digests: Iterable[bytes]) -> Counter[bytes]:
        """A row is known by its key, as its other fields may differ each time, unless this run has several forms."""
        forms = Counter(map(_key, set(self._digests[stream]))) if self._keys.get(stream) else Counter()
        return Counter(_key(digest) if forms[_key(digest)] == 1 else digest for digest in digests)

    def _replaces(self, earlier: "RowDigests", stream: str) -> bool:
        """Whether this run drops the earlier one's rows from the table."""
        version = earlier._versions.get(stream)
        return stream in self._snapshots or (version is not None and self._activated.get(stream, version) != version)

    def _digest(self, row: Row) -> bytes:
        whole = {name: value for name, value in row.record.items() if not name.startswith("_sdc_")}
        key = [row.record.get(name) for name in self._keys.get(row.stream, ())]
        return b"".join(hashlib.blake2b(_encode(part), digest_size=_DIGEST_BYTES).digest() for part in (key, whole))


def _key(digest: bytes) -> bytes:
    return digest[:_DIGEST_BYTES]


def spread(items: Sequence[Checkpoint], most: int) -> list[Checkpoint]:
    """Return at most `most` items, evenly spaced, with the first and the last."""
    count = min(most, len(items))
    return [items[at * (len(items) - 1) // max(count - 1, 1)] for at in range(count)]


def _bookmarks(state: dict[str, Any]) -> bytes:
    """The state without its receipts and output history, which say nothing of where to resume."""
    if isinstance(found := state.get("bookmarks"), dict):
        found = {stream: one | _NOT_BOOKMARKS if isinstance(one, dict) else one for stream, one in found.items()}
    return _encode(state | {"bookmarks": found})
