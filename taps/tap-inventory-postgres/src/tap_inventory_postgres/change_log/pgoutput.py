"""Decodes the messages of PostgreSQL's pgoutput plugin, protocol version 1, with values as text."""

import struct
from enum import Enum
from typing import NamedTuple

from lakehouse_kit import ConnectorError

_EPOCH_MICROSECONDS = 946_684_800_000_000  # PostgreSQL counts from 2000
_INT16, _INT32 = struct.Struct(">H").unpack_from, struct.Struct(">I").unpack_from
_TEXT, _NULL, _UNCHANGED, _INSERT, _DELETE, _NEW, _OLD = (*b"tnuIDN", b"KO")


class Absent(Enum):
    UNCHANGED = "a large value that the update left as it was, and the log does not repeat"


Row = list[bytes | Absent | None]


class Begin(NamedTuple):
    commit_at: int  # the position of its commit record
    microseconds: int  # since 1970
    xid: int


class Commit(NamedTuple):
    end: int


class Field(NamedTuple):
    name: bytes  # in the session's encoding, like the values
    type_id: int
    modifier: int
    is_identity: bool


class Layout(NamedTuple):
    """A Relation message: the columns of the rows that follow."""

    relation: int
    fields: list[Field]


class Change(NamedTuple):
    """An insert has no `old` and a delete no `new`. An update has `old` only if the replica identity asks for it."""

    relation: int
    old: Row | None
    new: Row | None


class Truncate(NamedTuple):
    relations: tuple[int, ...]


LogMessage = Begin | Commit | Layout | Change | Truncate | None


def decode(data: bytes) -> LogMessage:
    """Return None for a message that says nothing about rows."""
    message: LogMessage
    try:
        match data[:1]:
            case b"I" | b"U" | b"D":
                message, end = _change(data)
            case b"B":
                commit_at, microseconds, xid = struct.unpack_from(">QqI", data, 1)
                message, end = Begin(commit_at, microseconds + _EPOCH_MICROSECONDS, xid), 21
            case b"C":
                message, end = Commit(struct.unpack_from(">BQQq", data, 1)[2]), 26
            case b"R":
                message, end = _layout(data)
            case b"T":
                (count,) = _INT32(data, 1)
                message, end = Truncate(struct.unpack_from(f">{count}I", data, 6)), 6 + 4 * count
            case b"O" | b"Y":  # an origin or a type
                return None
            case _:
                raise ValueError
        if end == len(data):
            return message
    except (IndexError, ValueError, struct.error):
        pass
    cause = f"the change log holds a message that is not pgoutput's (type {data[:1]!r}, {len(data):,} bytes)."
    raise ConnectorError(cause, "Check that the slot's plugin is pgoutput, and run again.")


def _layout(data: bytes) -> tuple[Layout, int]:
    at = data.index(0, data.index(0, 5) + 1) + 2  # past its schema, its name and its kind of identity
    (count,), fields, at = _INT16(data, at), [], at + 2
    for _ in range(count):
        end = data.index(0, at + 1)
        type_id, modifier = struct.unpack_from(">Ii", data, end + 1)
        fields.append(Field(data[at + 1 : end], type_id, modifier, bool(data[at] & 1)))
        at = end + 9
    return Layout(_INT32(data, 1)[0], fields), at


def _change(data: bytes) -> tuple[Change, int]:
    old, at = _row(data, 6) if data[0] != _INSERT and data[5] in _OLD else (None, 5)
    if data[0] == _DELETE and old is not None:
        new = None
    elif data[0] != _DELETE and data[at] == _NEW:
        new, at = _row(data, at + 1)
    else:
        raise ValueError
    return Change(_INT32(data, 1)[0], old, new), at


def _row(data: bytes, at: int) -> tuple[Row, int]:
    row: Row = []
    (count,), at = _INT16(data, at), at + 2
    for _ in range(count):
        kind = data[at]
        if kind == _TEXT:
            start = at + 5
            at = start + _INT32(data, at + 1)[0]
            row.append(data[start:at])
        elif kind in (_NULL, _UNCHANGED):
            at += 1
            row.append(None if kind == _NULL else Absent.UNCHANGED)
        else:
            raise ValueError
    return row, at
