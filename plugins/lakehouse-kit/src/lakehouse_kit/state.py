"""Singer state: what a run starts from, and what it hands to the next one."""

import time
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import msgspec

from lakehouse_kit.bookmarks import Stored, stored
from lakehouse_kit.errors import ConnectorError, ErrorKind
from lakehouse_kit.protocol.messages import message_line
from lakehouse_kit.protocol.output import Output
from lakehouse_kit.protocol.output_history import HISTORY_KEY, OutputHistory, history_in
from lakehouse_kit.protocol.receipts import RECEIPT_KEY, Receipt, Stamp, next_stamp, stamp_in
from lakehouse_kit.protocol.state_throttle import StateMessage
from lakehouse_kit.resync import RESYNCED_AT

_PARENT_KEY = "parent_state"
_OUTPUT_KEYS = (RECEIPT_KEY, HISTORY_KEY)  # about what was sent. The streams never see them


class StreamState(msgspec.Struct, frozen=True, kw_only=True):
    """One stream's entry under `bookmarks`. Subclass it to keep more, with a default for each field, and no floats.

    The kit writes these two fields, whatever a `State` message has in them.
    """

    replication_key: str | None = None
    replication_key_value: Stored | None = None


StateT = TypeVar("StateT", bound=StreamState)


class InputState(msgspec.Struct, frozen=True):
    """The state that the run was given. Of each receipt it keeps only the stamp."""

    streams: Mapping[str, dict[str, Any]] = {}
    stamps: Mapping[str, Stamp | None] = {}
    #: False if the user wrote it by hand. Such a bookmark promises no earlier load.
    is_from_a_run: bool = False
    histories: Mapping[str, OutputHistory] = {}

    @classmethod
    def parse(cls, state: dict[str, Any]) -> "InputState":
        entries = state.get("bookmarks", {})
        if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
            raise ConnectorError("The state is not Singer state.", "Pass the last line that the target printed.")
        return cls(
            {name: {key: entry[key] for key in entry if key not in _OUTPUT_KEYS} for name, entry in entries.items()},
            {name: stamp_in(entry) for name, entry in entries.items()},
            any(RECEIPT_KEY in entry for entry in entries.values()),
            {name: history for name, entry in entries.items() if (history := history_in(entry))},
        )

    def of(self, stream: str, state_class: type[StateT], *, is_copy: bool = False) -> StateT:
        """Return the stream's own state, or its copy of its root's."""
        entry = self.streams.get(stream, {})
        entry = entry.get(_PARENT_KEY, {}) if is_copy else entry
        if (value := entry.get("replication_key_value")) is not None:
            entry = entry | {"replication_key_value": stored(value)}
        try:
            return msgspec.convert(entry, state_class)
        except msgspec.ValidationError as error:
            raise ConnectorError(
                f"its bookmark cannot be read ({error}).",
                "Correct the state, or clear it.",
                stream=stream,
                kind=ErrorKind.RELOAD_REQUIRED,
            ) from None


class OutputState:
    """The state that the next STATE message will carry: the input state, with what the run has saved since."""

    def __init__(self, given: InputState, output: Output) -> None:
        self._streams = dict(given.streams)
        self.stamps = dict(given.stamps)
        self.histories = dict(given.histories)
        #: For each name that the stream maps give, the streams that are sent under it.
        self.senders: dict[str, set[str]] = {}
        self.started_ms = time.time_ns() // 1_000_000
        self.output = output

    def save(self, stream: str, state: StreamState) -> None:
        values = msgspec.to_builtins(state)
        own_fields = (one.encode_name for one in msgspec.structs.fields(state))
        self._update(stream, {key: values.get(key) for key in own_fields if key not in StreamState.__struct_fields__})

    def save_bookmark(self, stream: str, key: str | None, value: Stored | None) -> None:
        """With no value, the key stays only beside the stream's own state, which may apply to that key alone."""
        has_own_state = self._streams.get(stream, {}).keys() - {RECEIPT_KEY, *StreamState.__struct_fields__}
        key = key if value is not None or has_own_state else None
        self._update(stream, {"replication_key": key, "replication_key_value": value})

    def save_entry(self, stream: str, entry: dict[str, Any]) -> None:
        """Replace all of the stream's entry but its receipt."""
        receipt = {key: value for key, value in self._streams.get(stream, {}).items() if key == RECEIPT_KEY}
        self._streams[stream] = entry | receipt

    def save_parent_state(self, stream: str, state: StreamState | None) -> None:
        self._update(stream, {_PARENT_KEY: msgspec.to_builtins(state)})

    def save_resync(self, stream: str, started: datetime) -> None:
        self._update(stream, {RESYNCED_AT: started.isoformat(timespec="milliseconds")})

    def save_receipt(self, stream: str, receipt: Receipt) -> None:
        self._update(stream, {RECEIPT_KEY: receipt.to_state()})

    def advance_stamp(self, stream: str) -> None:
        self.stamps[stream] = next_stamp(self.stamps.get(stream))

    def write(self, *, is_checkpoint: bool = False, is_final: bool = False) -> None:
        """Send the STATE, after everything that was held back. `StateMessage` explains the flags."""
        self.output.release()
        render = partial(_state_line, dict(self._streams), dict(self.histories))
        self.output.throttle.write_state(StateMessage(render, is_checkpoint, is_final))

    def line(self) -> bytes:
        return _state_line(self._streams, self.histories)

    def _update(self, stream: str, values: dict[str, Any]) -> None:
        """Merge `values` into the stream's entry. None removes a key."""
        merged = self._streams.get(stream, {}) | values
        if entry := {key: value for key, value in merged.items() if value is not None}:
            self._streams[stream] = entry
        else:
            self._streams.pop(stream, None)


def _state_line(streams: dict[str, dict[str, Any]], histories: Mapping[str, OutputHistory]) -> bytes:
    with_histories = {name: streams.get(name, {}) | {HISTORY_KEY: one} for name, one in histories.items()}
    return message_line("STATE", value={"bookmarks": streams | with_histories})
