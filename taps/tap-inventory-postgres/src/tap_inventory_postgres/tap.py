"""The tap, which lists the streams and checks the prerequisites."""

from functools import cached_property
from typing import Any

import lakehouse_kit
from lakehouse_kit import ConnectorError, LakehouseTap, nearest
from tap_inventory_postgres.catalog import discovery
from tap_inventory_postgres.connection.errors import ConnectError
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.settings import TapSettings
from tap_inventory_postgres.snapshot.shared import SharedSnapshot
from tap_inventory_postgres.streams import ChangeLog, TableStream


class TapInventoryPostgres(LakehouseTap[TapSettings]):
    """Reads PostgreSQL tables as snapshots, by a watermark, or from the change log."""

    name = "tap-inventory-postgres"
    settings_class = TapSettings

    def __init__(self, **kwargs: Any) -> None:
        self._is_test = False
        super().__init__(**kwargs)

    @cached_property
    def _sessions(self) -> SessionFactory:
        return SessionFactory(self.settings)

    def discover_streams(self) -> list[TableStream]:
        readers = SharedSnapshot(self._sessions), ChangeLog(self, self._sessions)
        if self.catalog_entries is not None:  # no source I/O may come before the opening receipts
            streams = [TableStream(entry["tap_stream_id"], None, entry, *readers) for entry in self.catalog_entries]
            names = [stream.name for stream in streams]
            is_discovered = any(stream.schema["properties"] for stream in streams)
            for name in self.settings.named_streams:
                if is_discovered and name not in names:  # a filter with a typo in that name would filter nothing
                    remedy = f"Did you mean {nearest(name, names)!r}? If it is new, refresh the catalog."
                    raise ConnectorError(f"The settings name the stream {name!r}, which the catalog lacks.", remedy)
            return streams
        session = self._sessions.session()
        if not self._is_test and (problems := discovery.unknown_schemas(session, self.settings)):
            raise problems[0]
        relations = discovery.discover(session, self.settings, self.logger)
        session.close()
        return [TableStream(name, relation, {}, *readers) for name, relation in relations.items()]

    @property
    def catalog_dict(self) -> dict[str, Any]:
        catalog = super().catalog_dict
        for entry in catalog["streams"]:
            if isinstance(stream := self.streams[entry["tap_stream_id"]], TableStream):
                discovery.complete_entry(entry, stream)
        return catalog

    def run_connection_test(self) -> bool:  # type: ignore[misc]
        """Report every failed prerequisite at once."""
        self._is_test, unchecked = True, None
        try:
            session, settings = self._sessions.session(), self.settings
            problems = discovery.unknown_schemas(session, settings) + discovery.missing_grants(session, settings)
        except ConnectError as error:
            problems, unchecked = self._sessions.diagnose(error)
        try:
            if self.settings.dask_scheduler:
                lakehouse_kit.ShardPool(self.settings, 1).close()
        except ConnectorError as error:
            problems.append(error)
        for problem in problems:
            self.logger.error("%s", problem)
        if unchecked is None:
            super().run_connection_test()
        if problems:
            rest = f" Not checked yet: {', '.join(unchecked)}." if unchecked else ""
            raise ConnectorError(f"{len(problems)} prerequisite(s) failed.{rest}")
        return True

    def close(self) -> None:
        self._sessions.close()
