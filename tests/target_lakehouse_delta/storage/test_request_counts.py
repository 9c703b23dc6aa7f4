"""OneLake bills each request, so their number is guarded here. The runs are in process."""

import pytest

from target_lakehouse_delta.run import run
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.sink.context import RunContext
from tests.support.singer import as_bytes
from tests.support.workloads import follower, nightly_run


class Input(list):
    stopped_by = None


def count_requests(lakehouse, gateway, messages, **settings):
    context = TargetSettings(uri=lakehouse.uri, storage_options=lakehouse.storage_options, **settings)
    with gateway.counting() as requests:
        run(RunContext(context), Input([as_bytes(messages)]))
    return len(requests)


@pytest.mark.parametrize(("mode", "rows", "at_most"), [("snapshot", 1, 35), ("changes", 24, 48)])
def test_run_of_one_table(remote, mode, rows, at_most):
    lakehouse, gateway = remote("onelake")
    counts = [count_requests(lakehouse, gateway, nightly_run(night, mode, rows=1)) for night in range(24)]
    assert sum(counts) / 24 <= at_most, counts
    assert (lakehouse.ids(), len(lakehouse.audit())) == (list(range(rows)), 24)


def test_commit_of_a_follower_with_32_partitions(remote):
    lakehouse, gateway = remote("onelake")
    assert count_requests(lakehouse, gateway, follower(25), batch_size_rows=1) / 25 <= 7
    assert lakehouse.ids() == sorted(list(range(25)) * 32)
