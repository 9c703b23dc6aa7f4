"""The tap."""

from lakehouse_kit.previous.tap import LakehouseTap
from tap_rest_paginated.settings import TapSettings
from tap_rest_paginated.sources import Shared
from tap_rest_paginated.stream import RestStream


class TapRestPaginated(LakehouseTap[TapSettings]):
    """Reads every page of a JSON API, or fails."""

    name = "tap-rest-paginated"
    settings_class = TapSettings

    def discover_streams(self) -> list[RestStream]:
        shared = Shared(self.settings)
        streams = {settings.name: RestStream(self, shared, settings) for settings in self.settings.streams}
        shared.streams.update(streams)
        for stream in streams.values():
            if stream.settings.parent:
                stream.leader = parent = streams[stream.settings.parent]
                parent.offspring.append(stream)
        return list(streams.values())
