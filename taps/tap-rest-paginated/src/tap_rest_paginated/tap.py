"""The tap, and the stream that each entry of `streams` becomes."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from lakehouse_kit import LakehouseStream, LakehouseTap, Record
from tap_rest_paginated.ledger import Ledger
from tap_rest_paginated.pages import PageReader
from tap_rest_paginated.pagination import Automatic
from tap_rest_paginated.settings import StreamSettings, TapSettings
from tap_rest_paginated.transport import Transport
from tap_rest_paginated.walk import Walk


class TapRestPaginated(LakehouseTap[TapSettings]):
    """Reads every page of a JSON API, or fails."""

    name = "tap-rest-paginated"
    settings_class = TapSettings

    def discover_streams(self) -> list["RestStream"]:
        return [RestStream(self, endpoint) for endpoint in self.settings.streams]


class RestStream(LakehouseStream):
    def __init__(self, tap: TapRestPaginated, endpoint: StreamSettings) -> None:
        super().__init__(tap, name=endpoint.name)
        self._api = tap.settings
        self._endpoint = endpoint
        self.primary_keys = endpoint.primary_keys
        self.origin = urlsplit(self._api.base_url).hostname

    @property
    def source(self) -> str:
        return (self._endpoint.path or "").partition("?")[0].strip("/ ") or self.name

    def get_blocks(self) -> Iterator[list[Record]]:
        endpoint, ledger = self._endpoint, Ledger(self.primary_keys)
        walk = Walk(
            Transport(self._api, self._api.headers | endpoint.headers),
            PageReader(endpoint.records_path, endpoint.total_path, check_total=endpoint.check_total),
            endpoint.pagination or Automatic(),
            ledger,
        )
        yield from walk.blocks(self._api.url_of(endpoint))
        if ledger.repeats:
            self.logger.warning("Stream %r: dropped %s rows that came twice.", self.name, f"{ledger.repeats:,}")
        if ledger.has_too_many:
            self.logger.warning("Stream %r: more records came than the API's count of %s.", self.name, ledger.total)
        self.source_rows = ledger.source_rows
