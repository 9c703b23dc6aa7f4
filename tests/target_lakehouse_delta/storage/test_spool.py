"""Blocks beyond the spool's memory go to a file, which lasts only as long as they do."""

import tempfile
import weakref

import pyarrow as pa

from target_lakehouse_delta.storage import spool


def test_blocks_share_one_file_which_goes_with_the_last_of_them(monkeypatch):
    files, make_file = weakref.WeakSet(), tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: files.add(file := make_file()) or file)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 8)
    rows = spool.Spool()
    for _ in range(2):  # the second time, the memory is free again
        blocks = [rows.put(pa.record_batch({"id": [number]})) for number in range(4)]
        del blocks[1]
        assert ([block.load()["id"][0].as_py() for block in blocks], len(files)) == ([0, 2, 3], 1)
        del blocks[1:]
        assert not files
        blocks.clear()
