"""What each of our taps says about `metadata` that it cannot honour. None of this reaches a source."""

import pytest

from lakehouse_kit import ConnectorError
from tap_eventhub.tap import TapEventhub
from tap_inventory_postgres.tap import TapInventoryPostgres
from tap_rest_paginated.tap import TapRestPaginated
from tests.support.database import catalog_of

ORDERS = {"name": "orders", "primary_keys": ["id"], "replication_key": "at", "replication_param": "since"}
LINES = {"name": "lines", "parent": "orders", "path": "orders/{id}/lines", "primary_keys": ["line"]}
REST = TapRestPaginated, {"base_url": "http://127.0.0.1:9", "streams": [ORDERS, LINES]}
ADDRESS = "Endpoint=sb://127.0.0.1:9;SharedAccessKeyName=reader;SharedAccessKey=unused-key;EntityPath=sales"
HUB = TapEventhub, {"connection_string": ADDRESS}


def check(tap_class, config, stream, edit):
    catalog = catalog_of(stream)
    catalog["streams"][0]["metadata"][0]["metadata"].update(edit)
    tap_class(config=config, catalog=catalog).streams[stream].check_catalog_edits()


@pytest.mark.parametrize(
    ("tap", "stream", "edit", "words"),
    [
        (REST, "orders", {"replication-key": "id"}, "its settings have 'at'"),
        (REST, "orders", {"replication-method": "LOG_BASED"}, "FULL_TABLE or INCREMENTAL"),
        (REST, "orders", {"replication-method": "INCREMENTAL", "key-properties": []}, "with no key"),
        (REST, "lines", {"replication-method": "FULL_TABLE"}, "no replication of its own"),
        (HUB, "sales", {"replication-method": "FULL_TABLE"}, "it is a log"),
        (HUB, "sales", {"replication-key": "at"}, "it is a log"),
    ],
)
def test_metadata_that_a_stream_cannot_honour_is_refused(tap, stream, edit, words):
    with pytest.raises(ConnectorError, match=words):
        check(*tap, stream, edit)


def test_postgres_names_the_metadata_that_its_settings_overrule(caplog):
    streams = {"public-orders": {"replication_key": "at", "primary_keys": ["id"]}}
    config = {"host": "127.0.0.1", "database": "shop", "user": "reader", "streams": streams}
    edit = {"replication-method": "FULL_TABLE", "replication-key": "id", "key-properties": ["code"]}
    check(TapInventoryPostgres, config, "public-orders", edit)
    assert all(f"the {name} in its metadata has no effect" in caplog.text for name in edit)
