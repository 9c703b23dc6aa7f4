"""The addresses that people paste, and where tables go in a Fabric lakehouse."""

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from lakehouse_kit import ConnectorError
from target_lakehouse_delta.storage.locations import parse_address
from tests.support.programs import Lakehouse
from tests.support.singer import records, schema, snapshot

HOST = "onelake.dfs.fabric.microsoft.com"
ONE_ROW = pa.table({"id": [1]})
WORKSPACE, ITEM = "0b1c2d3e-0000-4000-8000-000000000001", "0b1c2d3e-0000-4000-8000-000000000002"


@pytest.mark.parametrize(
    ("pasted", "root"),
    [
        (f" abfss://sales@{HOST}/gold.Lakehouse/ ", f"abfss://sales@{HOST}/gold.Lakehouse"),
        (f"abfss://sales@{HOST}/gold.lakehouse/Tables/dbo", f"abfss://sales@{HOST}/gold.lakehouse"),
        (f"https://{HOST}/{WORKSPACE}/{ITEM}/Files", f"abfss://{WORKSPACE}@{HOST}/{ITEM}"),
        ("https://onelake.blob.fabric.microsoft.com/sales/g.Lakehouse/Tables/", f"abfss://sales@{HOST}/g.Lakehouse"),
        (f"https://westus-{HOST}/sales/g.Lakehouse", f"abfss://sales@westus-{HOST}/g.Lakehouse"),
        (
            f"https://app.fabric.microsoft.com/groups/{WORKSPACE}/lakehouses/{ITEM}?experience=fabric-developer",
            f"abfss://{WORKSPACE}@{HOST}/{ITEM}",
        ),
    ],
)
def test_each_form_leads_to_the_lakehouse(pasted, root):
    address = parse_address(pasted)
    assert (address.root, address.means_root) == (root, True)


@pytest.mark.parametrize(
    ("pasted", "words"),
    [
        (f"abfss://sales@{HOST}", "names no lakehouse"),
        (f"abfss://sales@{HOST}/gold.Warehouse/Tables", "names no lakehouse"),
        (f"https://{HOST}/My%20sales/gold.Lakehouse", "GUIDs"),
        ("abc-def.datawarehouse.fabric.microsoft.com", "ABFS path"),
        ("https://app.powerbi.com/groups/me/list", "ABFS path"),
    ],
)
def test_address_of_something_else_is_refused(pasted, words):
    with pytest.raises(ConnectorError, match=words):
        parse_address(pasted)


def test_pasted_address_lands_in_the_lakehouse_or_names_the_right_one(remote, tmp_path):
    lakehouse, _ = remote("onelake")
    workspace = lakehouse.uri.removeprefix("abfss://").partition("@")[0]
    for number, uri in enumerate([f"{lakehouse.uri}/Tables", f"https://{HOST}/{workspace}/sales.Lakehouse/Files"]):
        lakehouse.load(schema(), records([number]), uri=uri).ok()
    assert lakehouse.ids() == [0, 1]
    for inside in ("Tables/dbo/items", "Files/bronze"):
        lakehouse.load(snapshot([1]), uri=f"{lakehouse.uri}/{inside}").failed(inside, f"Set it to {lakehouse.uri};")
    Lakehouse(tmp_path, f"{tmp_path}/lake/Tables").load(snapshot([1])).failed(f"Set it to {tmp_path}/lake;")


def test_tables_that_were_loaded_under_such_an_address_stay_there(remote, tmp_path):
    outer, _ = remote("onelake")
    nested = Lakehouse(tmp_path, f"{outer.uri}/Tables", outer.storage_options)
    write_deltalake(f"{nested.uri}/Tables/items", ONE_ROW, storage_options=outer.storage_options)
    assert "lakehouse doctor" in nested.load(schema(), records([2])).ok().log
    assert nested.ids() == [1, 2]


@pytest.mark.parametrize("marker", ["Tables/dbo", "Tables/dbo/schema.json.gz"])
def test_new_tables_go_into_dbo_where_there_is_one(remote, marker):
    lakehouse, _ = remote("onelake")
    write_deltalake(f"{lakehouse.uri}/Tables/old", ONE_ROW, storage_options=lakehouse.storage_options)
    lakehouse.store.files.put(marker, b"")
    lakehouse.load(schema("old"), records([2], "old"), schema(), records([3])).ok()
    assert (lakehouse.ids("old"), lakehouse.ids("dbo/items"), lakehouse.has("items")) == ([1, 2], [3], False)
    assert [row["target_table"] for row in lakehouse.audit("dbo/pipeline_audit_log")] == ["dbo.items", "old"]
