"""The tap, which lists the streams and checks the prerequisites."""

from functools import cached_property

from lakehouse_kit import ConnectorError
from lakehouse_kit.sql.errors import ConnectError
from lakehouse_kit.sql.tap import DatabaseTap
from tap_inventory_postgres.catalog import discovery
from tap_inventory_postgres.change_log.lag import report_lag
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.settings import TapSettings
from tap_inventory_postgres.snapshot.shared import SharedSnapshot
from tap_inventory_postgres.streams import ChangeLog, TableStream


class TapInventoryPostgres(DatabaseTap[TapSettings]):
    """Reads PostgreSQL tables as snapshots, by a watermark, or from the change log."""

    name = "tap-inventory-postgres"
    settings_class = TapSettings

    @cached_property
    def _sessions(self) -> SessionFactory:
        return SessionFactory(self.settings)

    def discover_streams(self) -> list[TableStream]:
        readers = SharedSnapshot(self._sessions), ChangeLog(self, self._sessions)
        if self.catalog_entries is not None:  # no source I/O may come before the opening receipts
            streams = [TableStream(entry["tap_stream_id"], None, entry, *readers) for entry in self.catalog_entries]
            self.check_named_streams(streams)
            return streams
        session = self._sessions.session()
        if not self.is_test and (problems := discovery.missing_schemas(session, self.settings)):
            raise problems[0]
        relations = discovery.discover(session, self.settings, self.logger)
        session.close()
        return [TableStream(name, relation, {}, *readers) for name, relation in relations.items()]

    def check_prerequisites(self) -> tuple[list[ConnectorError], list[str] | None]:
        try:
            session, settings = self._sessions.session(), self.settings
            report_lag(session, settings.replication_slot_name)
            return discovery.missing_schemas(session, settings) + discovery.missing_grants(session, settings), None
        except ConnectError as error:
            return self._sessions.diagnose(error)

    def close(self) -> None:
        self._sessions.close()
