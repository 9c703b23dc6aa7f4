import json
import zlib
from decimal import Decimal
from pathlib import Path

import msgspec
import pyarrow as pa
from pyarrow import parquet

from lakehouse_kit.batches.writer import BatchWriter
from lakehouse_kit.config.settings import BatchConfig
from lakehouse_kit.protocol.output import Output


def new_writer(folder, **more):
    config = {"encoding": {"format": "parquet"}, "storage": {"root": str(folder)}} | more
    return BatchWriter(msgspec.convert(config, BatchConfig), "items", Output(lambda: None))


def footers(capfd):
    found = []
    for message in map(json.loads, capfd.readouterr().out.splitlines()):
        path = Path((url := message["manifest"][0]).removeprefix("file://"))
        assert message["crc32"] == {url: zlib.crc32(path.read_bytes())}
        found.append(parquet.read_metadata(path))
    return found


def write(writer, block, times):
    for _ in range(times):
        writer.add(block)
    writer.flush()


def test_parquet_file_has_large_row_groups_with_statistics_and_snappy(tmp_path, capfd):
    block = pa.record_batch({"cost": pa.repeat(pa.scalar(Decimal("1.50"), pa.decimal128(10, 2)), 1 << 19)})
    write(new_writer(tmp_path), block, 5)
    (footer,) = footers(capfd)
    assert [footer.row_group(at).num_rows for at in range(footer.num_row_groups)] == [1 << 21, 1 << 19]
    column = footer.row_group(0).column(0)
    assert (column.compression, column.statistics.max, column.statistics.null_count) == ("SNAPPY", Decimal("1.5"), 0)


def test_large_rows_get_small_row_groups_and_batch_size_caps_a_file(tmp_path, capfd):
    write(new_writer(tmp_path, batch_size=45), pa.record_batch({"text": ["x" * (1 << 20)] * 4}), 12)
    assert [(footer.num_rows, footer.num_row_groups) for footer in footers(capfd)] == [(45, 3), (3, 1)]


def test_file_that_is_never_finished_is_removed(tmp_path):
    writer = new_writer(tmp_path)
    writer.add(pa.record_batch({"id": [1]}))
    assert len(list(tmp_path.iterdir())) == 1
    del writer
    assert not list(tmp_path.iterdir())
