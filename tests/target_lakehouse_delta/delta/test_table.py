import pyarrow as pa
import pytest
from deltalake import CommitProperties, write_deltalake

from target_lakehouse_delta.delta.table import open_table
from target_lakehouse_delta.delta.transaction import find_commit


@pytest.mark.parametrize(("own", "later"), [(1, 0), (1, 2), (10, 0), (10, 3)])
def test_history_is_that_of_the_opened_version_whatever_others_commit_later(lakehouse, own, later):
    def commit(numbers):
        for number in numbers:
            properties = CommitProperties(custom_metadata={"lakehouse.commit": str(number)})
            rows = pa.table({"id": [number]})
            write_deltalake(lakehouse.path / "Tables/items", rows, mode="append", commit_properties=properties)

    commit(range(own))
    table = open_table(lakehouse.store, "Tables/items")
    commit(range(own, own + later))
    assert [(entry.version, entry.id) for entry in table.history()] == [(at, str(at)) for at in reversed(range(own))]
    assert find_commit(table, str(own - 1), after=own - 2).version == own - 1
