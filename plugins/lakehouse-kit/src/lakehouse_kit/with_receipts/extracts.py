"""Counts each stream's rows, and adds the receipts to the tap's STATE messages. Nothing here does I/O."""

import json
import os
from collections.abc import Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lakehouse_kit.errors import ConnectorError, describe
from lakehouse_kit.protocol.receipts import WRAPPER_KEY, Mode, Proof, Receipt, Stamp, Status, next_stamp, receipts_in
from lakehouse_kit.with_receipts.catalog import Catalog
from lakehouse_kit.with_receipts.messages import Lines
from lakehouse_kit.with_receipts.snapshots import (
    Evidence,
    Observed,
    is_declared_full,
    is_resumed,
    likely_parents,
    replication_key,
    why_not_snapshot,
)
from lakehouse_kit.with_receipts.tap_state import TapState


class WrapperState(Struct, kw_only=True, omit_defaults=True):
    """What the wrapper keeps under its own key of the state. The tap never sees it."""

    stamps: dict[str, Stamp] = {}
    parents: dict[str, list[str]] = {}  # a run with few new rows may not show them again


class _Extract(Struct):
    receipt: Receipt  # the last one that was sent
    rows: int = 0
    batches: int = 0


class Extracts:
    """Opens a stream's extract at its first message, and closes all of them when the tap has exited."""

    def __init__(self, catalog: Catalog, state: str, own_state: WrapperState, source_ids: list[str]) -> None:
        self._own, self._source_ids = own_state, source_ids
        self._state_text = state.strip().replace("\n", " ").encode(errors="surrogateescape") or b"{}"
        self._given = json.loads(self._state_text.decode(errors="replace"))
        self._state = TapState.parse(self._given)
        self._observed: dict[str, Observed] = {}
        self._evidence = Evidence(
            catalog=catalog, given=self._state, streams=self._observed, known_parents=own_state.parents
        )
        self._extracts: dict[str, _Extract] = {}
        self._latest_receipts: dict[str, Receipt] = {}
        self._order, self._last_type = 0, ""
        self._active: set[str] = set()  # the streams that have had a message since the last STATE
        self._in_progress: set[str] = set()  # the streams that the last STATE marks as being read
        self._has_sent_state = False
        #: The tap sends its own receipts, so its output needs no change.
        self.has_own_receipts = False

    def take(self, lines: Lines) -> Iterator[bytes]:
        """Yield what to write in place of the lines."""
        if self.has_own_receipts:
            yield lines.text
        elif lines.type == "STATE":
            yield from self._take_state(lines)
        elif lines.stream and lines.type in ("SCHEMA", "RECORD", "BATCH", "ACTIVATE_VERSION"):
            self._observe(lines.stream, lines)
            if lines.stream not in self._extracts:
                yield self._open(lines.stream)
            self._count(lines.stream, lines)
            yield lines.text
        else:
            yield lines.text
        self._last_type = lines.type

    def complete(self) -> bytes:
        """Return the STATE that closes every extract as whole."""
        evidence = replace(self._evidence, final=self._state)
        for name, extract in self._extracts.items():
            receipt = self._counted(name, evidence, is_last=True)
            is_empty = receipt.mode is Mode.SNAPSHOT and not (extract.rows or extract.batches)
            source_rows = 0 if is_empty and is_declared_full(name, evidence) else None
            extract.receipt = replace(receipt, status=Status.COMPLETE, source_rows=source_rows)
            self._remember_parents(name, evidence)
        if not (self._extracts or self._has_sent_state):
            return b""
        return self._state_message({name: extract.receipt for name, extract in self._extracts.items()})

    def fail(self, error: ConnectorError) -> bytes:
        """Return the STATE that fails every extract. With none, a STATE would look like a run that had no rows."""
        reason = {"error": describe(error), "error_kind": error.kind and error.kind.value}
        failed = {
            name: replace(extract.receipt, status=Status.FAILED, proof=None, rows=extract.rows, **reason)
            for name, extract in self._extracts.items()
        }
        return self._state_message(failed) if failed else b""

    def _observe(self, name: str, lines: Lines) -> None:
        self._order += 1
        self._active.add(name)
        seen = self._observed.get(name) or Observed(first_message=self._order)
        if lines.type == "SCHEMA":
            body = lines.body()
            columns = body.schema.get("properties") if isinstance(body.schema, dict) else None
            keys = [body.bookmark_properties] if isinstance(body.bookmark_properties, str) else body.bookmark_properties
            columns = frozenset(columns if isinstance(columns, dict) else ())
            seen = replace(seen, columns=seen.columns | columns, bookmark_properties=tuple(keys or ()))
            seen = replace(seen, has_key=bool(body.key_properties))
        elif lines.type == "ACTIVATE_VERSION":
            closes = name in self._extracts and self._last_type != "SCHEMA"  # else it opens a version
            seen = replace(seen, has_closed_version=closes)
            if seen.first_record:
                seen = replace(seen, version_end=seen.version_end or self._order)
            else:
                seen = replace(seen, has_opened_version=True)
        else:
            seen = replace(seen, first_record=seen.first_record or self._order, last_record=self._order)
        self._observed[name] = seen

    def _observe_state(self, state: TapState) -> None:
        """Record which streams a new STATE, and the one before it, show as being read between the two."""
        in_progress = state.in_progress(self._evidence.given)
        syncing = state.currently_syncing
        throughout = {syncing} if isinstance(syncing, str) and syncing == self._state.currently_syncing else set()
        for name in self._active:
            seen = self._observed[name]
            self._observed[name] = replace(
                seen,
                in_progress=seen.in_progress | in_progress | self._in_progress,
                currently_syncing=seen.currently_syncing | throughout,
            )
        self._active, self._in_progress = set(), in_progress

    def _count(self, name: str, lines: Lines) -> None:
        extract = self._extracts[name]
        extract.rows += lines.count if lines.type == "RECORD" else 0
        extract.batches += lines.type == "BATCH"

    def _open(self, name: str) -> bytes:
        receipt = Receipt(
            id=os.urandom(16).hex(),
            mode=Mode.SNAPSHOT,
            status=Status.RUNNING,
            proof=Proof.EXIT_CODE,
            source=name,
            source_ids=self._source_ids,
            stamp=self._own.stamps.get(name),
            masks={},  # without this, the target would not clear the fields that its own stream maps hide
        )
        self._extracts[name] = _Extract(self._with_mode(name, receipt, self._evidence))
        return self._state_message({name: self._extracts[name].receipt})

    def _take_state(self, lines: Lines) -> Iterator[bytes]:
        text = bytes(lines.body().value)
        value = json.loads(text.decode(errors="replace"))
        if not self._extracts and self._opens_extracts(value):
            self.has_own_receipts = True
            yield lines.text
            return
        state = TapState.parse(value)
        self._observe_state(state)
        self._state, self._state_text, self._has_sent_state = state, text, True
        if not self._extracts:  # it waits, so that a tap that now crashes has sent nothing
            return
        changed = {}
        for name, extract in self._extracts.items():
            if (extract.rows, extract.batches) != (extract.receipt.rows or 0, extract.receipt.batches):
                extract.receipt = changed[name] = self._counted(name, self._evidence)
        # A STATE with no new rows repeats the latest receipts, so that it still is a checkpoint. They all count rows:
        # this STATE may be saved, and a tap may later echo it with no wrapper, so it must open no extract.
        self._latest_receipts = changed or self._latest_receipts
        yield self._state_message(self._latest_receipts)

    def _opens_extracts(self, value: object) -> bool:
        opened = {receipt.id for _, receipt in receipts_in(value) if receipt.opens}
        return bool(opened and opened - {receipt.id for _, receipt in receipts_in(self._given)})

    def _counted(self, name: str, evidence: Evidence, *, is_last: bool = False) -> Receipt:
        """Return the stream's receipt for the rows so far, and stamp them if later runs will build on them."""
        extract = self._extracts[name]
        last, receipt = extract.receipt, self._with_mode(name, extract.receipt, evidence)
        has_new_rows = (extract.rows, extract.batches) != (last.rows or 0, last.batches)
        if is_last if receipt.mode is Mode.SNAPSHOT else has_new_rows or last.mode is Mode.SNAPSHOT:
            self._own.stamps[name] = next_stamp(receipt.stamp)
        if receipt.mode is not last.mode:
            self._remember_parents(name, evidence)
        return replace(receipt, rows=extract.rows, batches=extract.batches, stamp=self._own.stamps.get(name))

    def _with_mode(self, name: str, receipt: Receipt, evidence: Evidence) -> Receipt:
        """A snapshot becomes `changes` as soon as there is a reason, and never changes back."""
        if receipt.mode is Mode.CHANGES or (reason := why_not_snapshot(name, evidence)) is None:
            return receipt
        return replace(
            receipt,
            mode=Mode.CHANGES,
            resumes=receipt.stamp is not None and is_resumed(name, evidence),
            replication_key=replication_key(name, evidence),
            note=f"Not loaded as a snapshot, so rows deleted at the source stay: {reason}" if reason else None,
        )

    def _remember_parents(self, name: str, evidence: Evidence) -> None:
        if not evidence.entry(name).is_incremental and (parents := likely_parents(name, evidence)):
            self._own.parents[name] = parents

    def _state_message(self, receipts: dict[str, Receipt]) -> bytes:
        """Add the wrapper's key to the text of the tap's state, which keeps every digit of its numbers."""
        own = {"extracts": {name: receipt.to_state() for name, receipt in receipts.items()}}
        own |= msgspec.to_builtins(self._own)
        if self._state_text.startswith(b"{"):
            members, extra = self._state_text[1:-1].strip(), {}
        else:
            members, extra = b"", {"tap_state": msgspec.Raw(self._state_text)}
        added = msgspec.json.encode({WRAPPER_KEY: own | extra})[1:]
        return b'{"type":"STATE","value":{' + members + (b"," if members else b"") + added + b"}\n"
