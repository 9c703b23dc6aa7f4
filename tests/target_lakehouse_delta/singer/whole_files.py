"""Loads Parquet BATCH files in process, with the size limits lowered so that a small file can be copied whole."""

import zlib
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import msgspec
from pyarrow import parquet

from target_lakehouse_delta.arrow import parquet_file
from target_lakehouse_delta.coordinator import Coordinator
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.singer.messages import MessageReader
from target_lakehouse_delta.sink.context import RunContext
from tests.support.singer import as_bytes


def batch(folder, rows, *, with_checksum=False, **options):
    path = folder / f"{len(list(folder.glob('*.parquet')))}.parquet"
    parquet.write_table(rows, path, **options)
    message = {"type": "BATCH", "stream": "items", "encoding": {"format": "parquet"}, "manifest": [str(path)]}
    return message | ({"crc32": {str(path): zlib.crc32(path.read_bytes())}} if with_checksum else {})


def path_of(message):
    return Path(message["manifest"][0])


@contextmanager
def loading(lakehouse, *messages, min_rows=1, **options):
    """The block runs between the last message and the end of the input."""
    config = msgspec.convert({"uri": lakehouse.uri} | options, TargetSettings)
    with mock.patch.multiple(parquet_file, MIN_WHOLE_ROWS=min_rows, _PIECE_ROWS=3):
        coordinator = Coordinator(context := RunContext(config))
        for message in MessageReader(keep_times=False).read(as_bytes(messages)):
            coordinator.take(message)
        yield context
        coordinator.finish(None)


def load(lakehouse, *messages, **options):
    with loading(lakehouse, *messages, **options) as context:
        pass
    return context.audit_rows()[0]


def is_copied(lakehouse, message):
    return path_of(message).read_bytes() in [Path(file).read_bytes() for file in lakehouse.delta().file_uris()]
