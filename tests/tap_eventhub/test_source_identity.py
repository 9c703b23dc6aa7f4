import pytest

from lakehouse_kit.config.settings import parse_settings
from lakehouse_sandbox.hub import Hub, serve_hub
from tap_eventhub.settings import TapSettings
from tests.tap_eventhub.pipeline import numbered


def keyed(host, hub="sales", key="c2VjcmV0=", more=""):
    key = f"SharedAccessKeyName=listen;SharedAccessKey={key}"
    return {"connection_string": f"Endpoint=sb://{host}/;{key};EntityPath={hub}{more}"}


def emulator(host):
    return keyed(host, more=";UseDevelopmentEmulator=true")


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        (keyed("shop.example"), keyed("SHOP.example.:5671", "Sales", "b3RoZXI="), True),
        (
            keyed("shop.example"),
            {"namespace": "shop.example", "eventhub_name": "sales", "auth": {"type": "default"}},
            True,
        ),
        (keyed("shop.example"), keyed("shop.example") | {"custom_endpoint": "gate:443", "consumer_group": "b"}, True),
        (emulator("localhost"), emulator("127.0.0.1:5672"), True),
        (emulator("localhost:5672"), emulator("localhost:5673"), False),
        (keyed("shop.example"), keyed("shop-test.example"), False),
        (keyed("shop.example"), keyed("shop.example", "refunds"), False),
    ],
)
def test_hub_is_known_by_its_namespace_and_name(one, other, is_same):
    identities = [parse_settings(TapSettings, settings).address.identity for settings in (one, other)]
    assert (identities[0] == identities[1]) == is_same


def test_table_takes_its_hub_by_another_name_and_key_and_refuses_another_port(hub, pipeline):
    hub.add(0, numbered([0]))
    pipeline.load()
    hub.add(0, numbered([1]))
    hub.key = "rotated"
    pipeline.load(connection_string=hub.connection_string.replace("127.0.0.1", "localhost"))
    assert (pipeline.ids(), pipeline.audit("proof"), pipeline.audit("verified")) == ([0, 1], "end_signal", True)
    with serve_hub(Hub(partitions=2)) as other:
        other.created = hub.created  # so that only its address tells it apart
        other.add(0, numbered([7, 8, 9]))
        pipeline.start(connection_string=other.connection_string).wait()[1].failed("source")
    assert pipeline.ids() == [0, 1]
