"""`meltano config test`, which sends the loader one made-up row."""

import pytest

from lakehouse_sandbox.server import Reply
from target_lakehouse_delta.singer.config_test import unless_config_test
from tests.support.meltano import Meltano
from tests.support.singer import TEXT, activate, as_bytes, records, schema, state

STREAM = "meltano_test_stream"
TEST = [schema(STREAM, name=TEXT), records([1], STREAM, name="Meltano Test Record"), state({}), activate(1, STREAM)]


def test_it_passes_under_meltano_and_leaves_nothing(tmp_path, lakehouse):
    result = Meltano(tmp_path).run("config", "test", "target-lakehouse")
    assert "Test data was written" in result.log, result.log  # Meltano logs this only if the loader has passed
    # Meltano 4.4.1 then signals the loader that has already exited, and usually crashes on that.
    assert result.code == 0 or "\nProcessLookupError" in result.log, result.log
    assert [path for path in lakehouse.path.rglob("*") if path.is_file()] == []
    assert list((lakehouse.path / "Tables").iterdir()) == []


def test_it_fails_if_tables_cannot_be_written(remote):
    lakehouse, gateway = remote("s3")
    gateway.hook = lambda request, _: Reply("", 403) if request.method == "PUT" and "Tables" in request.path else None
    lakehouse.load(TEST).failed("cannot write Tables", "permissions")
    assert lakehouse.store.files.list().collect() == []


@pytest.mark.parametrize(
    "messages",
    [TEST[:2], [TEST[0], records([1], STREAM, name="Ann"), state({})], [*TEST, records([2], STREAM)], [*TEST, b"{"]],
)
def test_real_stream_of_that_name_is_passed_on_whole(messages):
    chunks = [as_bytes([message]) for message in messages]
    assert b"".join(unless_config_test(iter(chunks))) == b"".join(chunks)
    assert unless_config_test(iter([b"", as_bytes(TEST)])) is None
