"""The tap."""

from functools import cached_property
from typing import Any

from lakehouse_kit import ConnectorError, nearest
from lakehouse_kit.previous.tap import LakehouseTap
from tap_inventory_postgres import discovery, failures
from tap_inventory_postgres.changes import ChangeLog
from tap_inventory_postgres.gateway import Gateway
from tap_inventory_postgres.prerequisites import failed_grants, failed_link
from tap_inventory_postgres.reading import Reading
from tap_inventory_postgres.settings import TapSettings
from tap_inventory_postgres.streams import TableStream


class TapInventoryPostgres(LakehouseTap[TapSettings]):
    """Reads PostgreSQL tables as snapshots, by a watermark, or from the change log."""

    name = "tap-inventory-postgres"
    settings_class = TapSettings

    def __init__(self, **kwargs: Any) -> None:
        # The SDK's own reading of a catalog drops `replication-method`.
        catalog = kwargs.get("catalog")
        self._entries = catalog.get("streams", []) if isinstance(catalog, dict) else None
        self._is_test = False
        super().__init__(**kwargs)

    @cached_property
    def gateway(self) -> Gateway:
        return Gateway(self.settings)

    @cached_property
    def change_log(self) -> ChangeLog:
        return ChangeLog(self, name="change log")

    @cached_property
    def reading(self) -> Reading:
        return Reading(self.gateway, self.settings, [stream for stream in self.running if not stream.leader])

    @property
    def running(self) -> list[TableStream]:
        return [stream for stream in self.streams.values() if isinstance(stream, TableStream) and stream.is_sending]

    def discover_streams(self) -> list[TableStream]:
        if self._entries is not None:  # no source I/O may come before the opening receipts
            streams = [TableStream(self, entry["tap_stream_id"], None, entry) for entry in self._entries]
            names = [stream.name for stream in streams]
            is_discovered = any(stream.schema["properties"] for stream in streams)
            for name in set(self.settings.named_streams).difference(names) if is_discovered else ():
                # A filter with a slip in it would filter nothing.
                raise ConnectorError(
                    f"The settings name the stream {name!r}, which the catalog lacks.",
                    f"Did you mean {nearest(name, names)!r}? If it is new, refresh the catalog.",
                )
            return streams
        session = self.gateway.session()
        for problem in () if self._is_test else discovery.unknown_schemas(session, self.settings):
            raise ConnectorError(problem)
        relations = discovery.discover(session, self.settings, self.logger)
        session.close()
        return [TableStream(self, name, relation, {}) for name, relation in relations.items()]

    @property
    def catalog_dict(self) -> dict[str, Any]:
        catalog = super().catalog_dict
        for entry in catalog["streams"]:
            if isinstance(stream := self.streams[entry["tap_stream_id"]], TableStream):
                discovery.enrich(entry, stream)
        return catalog

    def run_connection_test(self) -> bool:  # type: ignore[misc]
        self._is_test = True
        try:
            problems, unchecked = failed_grants(self.gateway, self.settings), None
        except failures.ConnectError as error:
            problems, unchecked = failed_link(self.gateway, self.settings, error)
        for problem in problems:
            self.logger.error("%s", problem)
        if unchecked is None:
            super().run_connection_test()
        if problems:
            rest = f" Not checked yet: {', '.join(unchecked)}." if unchecked else ""
            raise ConnectorError(f"{len(problems)} prerequisite(s) failed.{rest}")
        return True

    def close(self) -> None:
        self.gateway.close()
