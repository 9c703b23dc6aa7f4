"""The streams. Each describes itself to the kit, and hands a frozen request to a reader."""

from typing import Any

from lakehouse_kit import DELETED_AT, LakehouseStream, LakehouseTap, Mode
from tap_inventory_postgres.catalog import options
from tap_inventory_postgres.catalog.plan import Messages, Request
from tap_inventory_postgres.catalog.relations import Relation
from tap_inventory_postgres.change_log.reader import read_change_log
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.settings import TapSettings
from tap_inventory_postgres.snapshot.shared import SharedSnapshot
from tap_inventory_postgres.state import TableState
from tap_inventory_postgres.types.converter import Converter


class ChangeLog(LakehouseStream):
    """The parent of the LOG_BASED streams. It has no rows of its own, and is in no catalog."""

    isolates_children = True

    def __init__(self, tap: LakehouseTap[TapSettings], sessions: SessionFactory) -> None:
        super().__init__(tap, name="change log")
        self._sessions, self.origin = sessions, sessions.origin

    def get_blocks(self) -> Messages:
        run = self.tap.run_context
        tables = [one.request() for one in self.children if isinstance(one, TableStream) and one.is_active]
        states = {name: run.state.of(name, TableState) for name, saved in run.state.streams.items() if "lsn" in saved}
        return read_change_log(self._sessions, tables, states, run.active)


class TableStream(LakehouseStream):
    """A table, a view or a query. `relation` comes from discovery, and `entry` from a catalog."""

    state_class = TableState
    saved_state: TableState
    source_identities = ()  # reported once the server has been reached

    def __init__(
        self,
        tap: LakehouseTap[TapSettings],
        name: str,
        relation: Relation | None,
        entry: dict[str, Any],
        snapshot: SharedSnapshot,
        change_log: ChangeLog,
    ) -> None:
        schema = Converter(relation.columns).schema if relation else entry.get("schema")
        super().__init__(tap, {"type": "object", "properties": {}} | (schema or {}), name)
        self.relation, self._entry, self._snapshot, self.origin = relation, entry, snapshot, change_log.origin
        self._options = options.resolve(name, tap.settings, entry)
        if self._options.replication_method == "LOG_BASED" and not self._options.max_record_count:
            self.parent, self.kept_columns = change_log, [DELETED_AT]
        self._set_keys()

    def apply_catalog(self, catalog: Any) -> None:
        super().apply_catalog(catalog)
        self._set_keys()

    def _set_keys(self) -> None:
        self.primary_keys = options.primary_key(self._options, self._entry, self.relation.key if self.relation else ())
        self.replication_key = self._options.replication_key

    @property
    def source(self) -> str:
        schema = self.relation.schema if self.relation else options.stream_metadata(self._entry).get("schema-name")
        schema = schema or self.name.partition("-")[0]
        return self.name if self._options.query else f"{schema}.{self.name.removeprefix(schema + '-')}"

    @property
    def mode(self) -> Mode:
        resumes_log = self.parent and "lsn" in self.tap.run_context.state.streams.get(self.name, {})
        return Mode.CHANGES if resumes_log or self._options.replication_method == "INCREMENTAL" else Mode.SNAPSHOT

    def request(self) -> Request:
        return Request(
            stream=self,
            name=self.name,
            is_upserted=self._options.replication_method != "FULL_TABLE",
            options=self._options,
            entry=self._entry,
            where=self.tap.settings.where(self.name),
            zone=self.tap.settings.source_timezone,
            limit=self.limit or self._options.max_record_count,
            fields=self.fields,
            state=self.saved_state,
            bookmark=self.bookmark,
        )

    def get_blocks(self) -> Messages:
        tables = (one for one in self.tap.streams.values() if isinstance(one, TableStream) and not one.parent)
        return self._snapshot.read(self.name, (table.request() for table in tables if table.is_active))
