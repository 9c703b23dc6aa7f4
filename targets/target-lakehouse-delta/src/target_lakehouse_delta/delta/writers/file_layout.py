"""Decides which files a commit's rows go into.

Direct Lake likes large files, but an upsert rewrites each file that it touches, and most upserts touch the newest rows.
So a large upsert puts its last rows into a small file of their own, the tail.
"""

from itertools import accumulate, groupby
from typing import NamedTuple

import pyarrow as pa

from target_lakehouse_delta.arrow.parquet_file import ParquetFile
from target_lakehouse_delta.delta.writers import whole_files
from target_lakehouse_delta.storage.spool import Block

_TAIL_FROM_ROWS = 2 << 20  # fewer rows are one row group, and quick to rewrite
_TAIL_SHARE, _MAX_TAIL_ROWS = 16, 2 << 20
_PART_BYTES = 1 << 30  # in memory. A part's files wait in the temporary folder until it is whole


class Layout(NamedTuple):
    files: list[ParquetFile]  # the BATCH files that are copied as they are
    parts: list[list[Block]]  # the other rows. There is at least one part, and no two share a file
    has_tail: bool


def plan(blocks: list[Block], schema: pa.Schema, *, may_copy: bool, is_upserted: bool) -> Layout:
    rows = sum(block.rows for block in blocks)
    tail_rows = min(rows // _TAIL_SHARE, _MAX_TAIL_ROWS) if is_upserted and rows >= _TAIL_FROM_ROWS else 0
    tail_length = sum(count <= tail_rows for count in accumulate(block.rows for block in reversed(blocks)))
    tail = blocks[-max(1, tail_length) :] if tail_rows else []
    files = whole_files.choose(blocks, schema) if may_copy else []
    if tail and (last := tail[-1].file) in files and len(last) > tail_rows:  # it is too large, so it is split
        files.remove(last)
    left_out = {*files, *tail}
    body = [block for block in blocks if block not in left_out and block.file not in left_out]
    numbered = zip((size // _PART_BYTES for size in accumulate(block.size for block in body)), body, strict=True)
    parts = [[block for _, block in part] for _, part in groupby(numbered, lambda pair: pair[0])]
    parts.append([block for block in tail if block.file not in files])
    return Layout(files, list(filter(None, parts)) or [[]], bool(tail))
