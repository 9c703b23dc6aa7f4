"""Which relations become streams, and what the catalog says of them."""

import logging
from typing import Any

from lakehouse_kit import ConnectorError, describe, meltano_streams, nearest
from tap_inventory_postgres.catalog import Catalog, Relation
from tap_inventory_postgres.choices import metadata
from tap_inventory_postgres.connection import Session
from tap_inventory_postgres.settings import TapSettings
from tap_inventory_postgres.streams import TableStream


def discover(session: Session, settings: TapSettings, logger: logging.Logger) -> dict[str, Relation | None]:
    """A stream that the user has named is always listed, so that a run can say why it cannot be read."""
    named = [*settings.named_streams, *(name for name in meltano_streams() if not set(name) & set("*?["))]
    catalog = Catalog(session, settings.source_timezone)
    relations = catalog.relations(named, settings.filter_schemas)
    for relation in relations:
        if relation.columns and not relation.is_populated and relation.stream not in named:
            logger.warning("Stream %r: %s", relation.stream, relation.unpopulated_warning)
    listed = [one for one in relations if one.columns and (one.is_populated or one.stream in named)]
    found: dict[str, Relation | None] = {relation.stream: relation for relation in listed}
    if hidden := [relation.stream for relation in relations if relation.forbidden and not relation.columns]:
        logger.warning("The role may not read %s of the tables, such as %s.", len(hidden), hidden[0])
    for relation in relations:
        if relation.columns and relation.forbidden:
            logger.warning("Stream %r: the role may not read %s.", relation.stream, list(relation.forbidden))
    for name in named:
        found.setdefault(name, None)
        if name in settings.streams and (query := settings.streams[name].query):
            try:
                found[name] = catalog.query(name, query)
            except ConnectorError as error:
                logger.warning("Stream %r: %s", name, describe(error))
                found[name] = None
    return found


def unknown_schemas(session: Session, settings: TapSettings) -> list[str]:
    known = [name for (name,) in session.rows("SELECT nspname FROM pg_namespace")]
    return [
        f"filter_schemas names no schema: {schema!r}. Did you mean {nearest(schema, known)!r}?"
        for schema in settings.filter_schemas
        if schema not in known
    ]


def enrich(entry: dict[str, Any], stream: TableStream) -> None:
    """Add what the SDK's catalog leaves out, such as a decimal's precision."""
    del entry["replication_method"]  # or it would outlast a change to default_replication_method
    entry.pop("replication_key", None)
    marks = metadata(entry)
    marks.pop("replication-key", None)
    if not (relation := stream.relation):
        return
    entry["schema"] = stream.schema
    if relation.table:
        entry |= {"table_name": relation.table, "is_view": relation.kind in "vm"}
        marks |= {"schema-name": relation.schema, "is-view": relation.kind in "vm"}
    types = {column.name: column.sql_type for column in relation.columns}
    for item in entry["metadata"]:
        if item["breadcrumb"]:
            item["metadata"]["sql-datatype"] = types[item["breadcrumb"][1]]
