"""Decides which relations become streams, and what the Singer catalog says of them."""

import logging
from typing import Any

from lakehouse_kit import ConnectorError, describe, meltano_streams, nearest
from tap_inventory_postgres.catalog.relations import Relation, SystemCatalog
from tap_inventory_postgres.catalog.stream import RelationStream, stream_metadata
from tap_inventory_postgres.connection.session import Session
from tap_inventory_postgres.settings import TapSettings


def discover(session: Session, settings: TapSettings, logger: logging.Logger) -> dict[str, Relation | None]:
    """A stream that the user has named is always listed, so that a run can say why it cannot be read."""
    named = [*settings.named_streams, *(name for name in meltano_streams() if not set(name) & set("*?["))]
    catalog = SystemCatalog(session, named, settings.filter_schemas)
    found: dict[str, Relation | None] = {}
    for relation in (one for one in catalog.relations if one.columns):
        if relation.is_populated or relation.stream in named:
            found[relation.stream] = relation
        else:
            logger.warning("Stream %r: %s", relation.stream, relation.unpopulated_warning)
        if relation.forbidden:
            logger.warning("Stream %r: the role may not read %s.", relation.stream, list(relation.forbidden))
    if hidden := [relation.stream for relation in catalog.relations if relation.is_hidden]:
        logger.warning("The role may not read %s of the tables, such as %s.", len(hidden), hidden[0])
    for name in named:
        found.setdefault(name, None)
        if name in settings.streams and (query := settings.streams[name].query):
            try:
                found[name] = catalog.relation(name, query)
            except ConnectorError as error:
                logger.warning("Stream %r: %s", name, describe(error))
                found[name] = None
    return found


def unknown_schemas(session: Session, settings: TapSettings) -> list[ConnectorError]:
    known = [name for (name,) in session.rows("SELECT nspname FROM pg_namespace")]
    return [
        ConnectorError(f"filter_schemas names no schema: {schema!r}.", f"Did you mean {nearest(schema, known)!r}?")
        for schema in settings.filter_schemas
        if schema not in known
    ]


def missing_grants(session: Session, settings: TapSettings) -> list[ConnectorError]:
    """Return the problems that no stream would report, because the role cannot see enough for there to be one."""
    relations = SystemCatalog(session, [], settings.filter_schemas).relations
    if not (settings.filter_schemas or all(one.is_hidden for one in relations)):
        return []  # a role is rarely meant to read everything
    remedy = "Ask the administrator for:"
    return [
        ConnectorError(f"Grants: the role may not read {one.sql}.", remedy, sql=one.grant(session.role))
        for one in relations
        if one.is_hidden and one.stream not in settings.named_streams
    ]


def complete_entry(entry: dict[str, Any], stream: RelationStream) -> None:
    """Add what the SDK's catalog entry leaves out, such as a decimal's precision."""
    del entry["replication_method"]  # or it would outlast a change to default_replication_method
    entry.pop("replication_key", None)
    metadata = stream_metadata(entry)
    metadata.pop("replication-key", None)
    if not (relation := stream.relation):
        return
    entry["schema"] = stream.schema
    if relation.table:
        entry |= {"table_name": relation.table, "is_view": relation.kind in "vm"}
        metadata |= {"schema-name": relation.schema, "is-view": relation.kind in "vm"}
    types = {column.name: column.sql_type for column in relation.columns}
    for item in entry["metadata"]:
        if item["breadcrumb"]:
            item["metadata"]["sql-datatype"] = types[item["breadcrumb"][1]]
