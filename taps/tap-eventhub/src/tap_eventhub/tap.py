"""The tap."""

from lakehouse_kit import LakehouseStream, LakehouseTap
from tap_eventhub.settings import TapSettings
from tap_eventhub.streams import EventStream


class TapEventhub(LakehouseTap[TapSettings]):
    """Reads each event of an Azure Event Hub exactly once."""

    name = "tap-eventhub"
    settings_class = TapSettings

    def discover_streams(self) -> list[LakehouseStream]:
        events = EventStream(self)
        return [events, events.undecodable]
