"""Reads and saves the state files that the command keeps under `.meltano/lakehouse/`."""

from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


def read_json(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError):  # a power cut can leave it empty
        return None


def save_json(path: Path, value: object) -> None:
    """Replace the file at once. Only one process may write it at a time."""
    draft = path.with_suffix(".draft")
    draft.write_bytes(msgspec.json.encode(value))
    draft.replace(path)
