import socket
import threading

import pytest
from azure.eventhub import EventHubConsumerClient

from lakehouse_kit import ConnectorError
from lakehouse_kit.config.settings import parse_settings
from tap_eventhub.rows import RowBuilder
from tap_eventhub.settings import Address, TapSettings
from tests.support.entra import stand_in_az
from tests.tap_eventhub.pipeline import numbered

KEYED = "Endpoint=sb://shop.example/;SharedAccessKeyName=listen;SharedAccessKey=c2VjcmV0="


def test_wrong_key_ends_the_run_and_is_not_told(hub, pipeline):
    tap = pipeline.fail("refused the credentials", connection_string=hub.connection_string.replace(hub.key, "wr0ng"))
    assert "wr0ng" not in tap.log + pipeline.audit("error")
    assert pipeline.audit("error_kind") == "access_denied"


def test_what_is_missing_is_named_even_on_an_empty_hub(hub, pipeline):
    pipeline.tap(connection_string=f"{hub.connection_string}2").failed("does not have the hub 'sales2'")
    pipeline.tap(consumer_group="mine").failed("does not have the consumer group 'mine'")
    pipeline.tap(partitions=[7]).failed("no partition '7', only 0, 1")


def test_port_that_never_answers_ends_the_run(hub, pipeline):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        address = hub.connection_string.replace(str(hub.port), str(deaf.getsockname()[1]))
        pipeline.tap(connection_string=address, timeout_seconds=0.2, max_retries=1).failed(
            "after 2 tries", "no response"
        )


def test_stolen_link_ends_a_follower(hub, pipeline):
    hub.add(0, numbered([0]))
    running = pipeline.start(follow=True)
    pipeline.wait_for_ids([0])
    with EventHubConsumerClient.from_connection_string(hub.connection_string, "$Default") as thief:
        options = {"partition_id": "0", "owner_level": 1}
        stealing = threading.Thread(target=thief.receive, args=(lambda *_: None,), kwargs=options, daemon=True)
        stealing.start()
        running.failed("another reader has taken", "consumer_group")
    stealing.join(60)


def test_entra_id_over_websockets(hub, pipeline, tmp_path):
    env = stand_in_az(tmp_path, """echo '{"accessToken": "t0ken", "expires_on": 4000000000}'""")
    hub.add(1, numbered(range(3)))
    settings = {
        "connection_string": f"Endpoint=sb://127.0.0.1:{hub.port};UseDevelopmentEmulator=true",
        "eventhub_name": "sales",
        "auth": {"type": "azure_cli"},
        "websockets": True,
        "custom_endpoint": f"127.0.0.1:{hub.port}",
        "env": env,
    }
    pipeline.tap(**settings).failed("refused the credentials", "Data Receiver")
    hub.tokens.add("t0ken")
    assert [record["id"] for record in pipeline.tap(**settings).ok().records] == [0, 1, 2]
    stand_in_az(tmp_path, """echo "Please run 'az login'" >&2; exit 1""")
    pipeline.tap(**settings).failed("Entra ID gave no token", "az login")


@pytest.mark.parametrize(
    "settings",
    [
        {"connection_string": f' "{KEYED};EntityPath=sales;"\r\n'},
        {"connection_string": KEYED.replace(";", "; "), "eventhub_name": "sales "},
        {"namespace": "sb://shop.example/", "eventhub_name": "sales", "auth": {"type": "default"}},
    ],
)
def test_address_as_it_is_pasted(settings):
    assert parse_settings(TapSettings, settings).address == Address("shop.example", "sales")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"connection_string": None}, "either connection_string"),
        ({"connection_string": "c2VjcmV0="}, "must look like"),
        ({"connection_string": KEYED}, "Set eventhub_name"),
        ({"connection_string": "HostName=iot.example;SharedAccessKey=c2VjcmV0="}, "Built-in endpoints"),
        ({"connection_string": None, "namespace": "shop", "auth": {"type": "default"}}, "whole host name"),
        ({"eventhub_name": "other"}, "is for 'sales'"),
        ({"auth": {"type": "azure_cli"}}, "Remove one"),
        ({"start": "01/02/2026"}, "earliest, latest"),
        ({"start": "2999-01-01"}, "future"),
        ({"body_format": "jsonl"}, "Did you mean 'json'"),
        ({"body_format": "csv", "records_path": "$.a"}, "for json bodies"),
        ({"records_path": "$.["}, "not a JSONPath"),
        ({"encoding": "zip"}, "encoding"),
    ],
)
def test_bad_setting_is_named(settings, words):
    config = {"connection_string": f"{KEYED};EntityPath=sales"} | settings
    with pytest.raises(ConnectorError, match=words) as caught:
        RowBuilder(parse_settings(TapSettings, config), stream=None)
    assert "c2VjcmV0" not in str(caught.value)
