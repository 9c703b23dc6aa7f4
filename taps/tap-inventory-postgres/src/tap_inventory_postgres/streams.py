"""A table, a view or a query as a stream."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from lakehouse_kit import DELETED_AT, ConnectorError, Mode
from lakehouse_kit.previous.stream import LakehouseStream
from tap_inventory_postgres.catalog import Relation
from tap_inventory_postgres.choices import Choices, metadata
from tap_inventory_postgres.columns import Converter
from tap_inventory_postgres.plan import Plan

if TYPE_CHECKING:
    from tap_inventory_postgres.tap import TapInventoryPostgres

_MARKS = ("replication_key", "replication_key_value", "pending", "xmin", "checksum", "lsn", "shape", "server")


class TableStream(LakehouseStream):
    tap: "TapInventoryPostgres"
    selects_fields = True
    tracks_bookmark = False
    reads_all = False
    #: Set once the server has been reached.
    source_identities: Sequence[object] = ()

    def __init__(
        self, tap: "TapInventoryPostgres", name: str, relation: Relation | None, entry: dict[str, Any]
    ) -> None:
        """`relation` comes from discovery, and `entry` from a catalog. A run reads the columns anew."""
        self.choices = Choices.of(name, tap.settings, entry)
        self.relation = relation
        schema = Converter(relation.columns).schema if relation else entry.get("schema")
        super().__init__(tap, {"type": "object", "properties": {}} | (schema or {}), name)
        self.origin = tap.gateway.origin
        self._schema_name = (
            relation.schema if relation else metadata(entry).get("schema-name") or name.partition("-")[0]
        )
        if self.choices.method == "LOG_BASED" and not self.choices.max_record_count:
            self.leader, self.kept_columns = tap.change_log, [DELETED_AT]
        self._choose()

    def apply_catalog(self, catalog: Any) -> None:
        super().apply_catalog(catalog)
        self._choose()

    def _choose(self) -> None:
        self.primary_keys = self.choices.key(self.relation.key if self.relation else (), ())
        self.replication_key = self.choices.replication_key

    @property
    def source(self) -> str:
        if self.choices.own.query:
            return self.name
        return f"{self._schema_name}.{self.name.removeprefix(self._schema_name + '-')}"

    @property
    def mode(self) -> Mode:
        resumes_log = self.leader is not None and "lsn" in self.saved
        return Mode.CHANGES if self.choices.method == "INCREMENTAL" or resumes_log else Mode.SNAPSHOT

    @property
    def resumes(self) -> bool:
        return super().resumes and not self.reads_all

    def plan(self, relation: Relation) -> Plan:
        settings, is_snapshot = self.tap.settings, self.choices.method == "FULL_TABLE"
        chosen = self._choose_columns(relation)
        key = self.choices.key(relation.key, chosen.keys())
        wanted = [name for name in chosen if chosen[name]]
        self.primary_keys = key = key or (() if is_snapshot else relation.unique_key_among(wanted))
        columns = [one for one in relation.columns if one.name in (*wanted, *key, self.replication_key)]
        if not columns:
            raise ConnectorError("none of its columns is selected.", "Select one, or deselect the stream.")
        if not is_snapshot and any(column.name == DELETED_AT for column in columns):
            raise ConnectorError(f"its own column {DELETED_AT} would delete rows.", "Deselect it, or use FULL_TABLE.")
        plan = Plan(
            relation=relation,
            columns=columns,
            method=self.choices.method,
            key=key,
            is_key_declared=bool(self.choices.own.primary_keys) or list(key) != list(relation.key),
            where=settings.where(self.name),
            zone=settings.source_timezone,
            encoding=self.tap.gateway.legacy_encoding,
            maps=self.map_rules,
        )
        for column in key:
            plan.column(column, "its key")
        return plan

    def _choose_columns(self, relation: Relation) -> dict[str, bool]:
        grant = relation.grant(self.tap.gateway.role)
        if relation.forbidden and not relation.columns:
            raise ConnectorError("the role may not read it.", f"Ask the administrator for: {grant}")
        for column in relation.forbidden:
            if self.mask.get(("properties", column)):  # it was readable when the catalog was made
                raise ConnectorError(f"the role may not read {column!r}.", f"Deselect it, or ask for: {grant}")
        selected = self.selected_fields([*(column.name for column in relation.columns), *relation.forbidden])
        # The state remembers deselected columns by their number, which a renaming keeps.
        before, withheld = self.saved.get("withheld", {}), {}
        for one in relation.columns:
            number = f"{relation.oid}.{one.number}"
            if one.name not in selected:
                withheld[number] = before.get(number, one.name)
            elif before.get(number, one.name) != one.name:
                withheld[number] = before[number]
                selected.remove(one.name)
                self.warn_once(f"{one.name!r} is withheld until the state is cleared: it was {before[number]!r}.")
        self.save(withheld=withheld if relation.oid and withheld else None)
        return {column.name: column.name in selected for column in relation.columns}

    def fall_back_to_snapshot(self) -> None:
        """For a LOG_BASED stream whose changes the server does not log."""
        self.logger.info("Stream %r: the change log does not cover it, so it is read as a snapshot.", self.name)
        if self.mode is Mode.CHANGES:
            self.restart(Mode.SNAPSHOT)
        self.choices, self.kept_columns = replace(self.choices, method="FULL_TABLE"), ()

    def skip(self, reason: str) -> None:
        """Close as partial, with no schema and no rows, which leaves the table and the state as they are."""
        self.warn_once(reason)
        self.partial, self.lands_when_empty, self.note = True, False, reason

    def mark(self, **marks: Any) -> None:
        """Save this method's marks, and drop those of the others, which no longer describe the table."""
        self.save(**dict.fromkeys(_MARKS) | marks)

    def get_blocks(self) -> Iterator[pa.RecordBatch]:
        return self.tap.reading.blocks(self)
