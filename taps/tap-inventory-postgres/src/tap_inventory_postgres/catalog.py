"""What the database holds: its tables and views, with their columns and keys."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from lakehouse_kit import ConnectorError
from tap_inventory_postgres import columns
from tap_inventory_postgres.columns import Column
from tap_inventory_postgres.connection import Session, literal, name

_BOOLEAN, _MONEY, _DATE, _TIMESTAMP, _TIMESTAMPTZ, _NUMERIC = 16, 790, 1082, 1114, 1184, 1700
_CHAR, _INTERVAL, _RECORD, _JSONB = 1042, 1186, 2249, 3802
_INTEGERS, _FLOATS = (20, 21, 23, 26), (700, 701)

_RELATIONS = """
SELECT c.oid::int8, n.nspname, c.relname, c.relkind, c.relispartition,
    c.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid),
    c.relfilenode::int8, EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary),
    c.relispopulated, has_schema_privilege(n.oid, 'USAGE'),
    (SELECT json_agg(json_build_array(attname, atttypid::int8, atttypmod, format_type(atttypid, atttypmod), attnum,
            attgenerated <> '', attnotnull, has_column_privilege(c.oid, attnum, 'SELECT')) ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
    (SELECT json_agg(key.names ORDER BY i.indisprimary DESC, i.indisreplident DESC, i.indexrelid)
        FROM pg_index i, LATERAL (
            SELECT json_agg(a.attname ORDER BY k.place) AS names, bool_and(a.attnotnull) AS filled
            FROM unnest(i.indkey) WITH ORDINALITY k(attnum, place)
            JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = k.attnum WHERE k.place <= i.indnkeyatts) key
        WHERE i.indrelid = c.oid AND i.indisunique AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL
            AND key.filled)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
    AND ({wanted})
ORDER BY 2, 3
"""
_DERIVED_TYPES = """
SELECT t.oid::int8, t.typbasetype::int8, t.typtypmod, t.typelem::int8, e.typdelim
FROM pg_type t LEFT JOIN pg_type e ON e.oid = t.typelem
WHERE t.typtype = 'd' OR t.typoutput = 'array_out'::regproc
"""
# citext, and the types that may hold an unconstrained numeric or an interval: composites, and ranges of those two.
_LOOSELY_COMPARED_TYPES = f"""
SELECT t.oid::int8, t.typname = 'citext' FROM pg_type t
LEFT JOIN pg_class c ON c.oid = t.typrelid LEFT JOIN pg_range r ON r.rngtypid = t.oid
WHERE t.typname = 'citext' AND t.typtype = 'b' OR c.relkind = 'c' OR r.rngsubtype IN ({_NUMERIC}, {_INTERVAL})
"""


@dataclass(frozen=True, kw_only=True)
class Relation:
    """A table, a view, or a query that the user has named."""

    stream: str
    sql: str  # what follows FROM
    columns: tuple[Column, ...]  # those that the role may read
    kind: str = "query"  # or pg_class.relkind
    oid: int = 0
    file: int = 0  # changes when it is truncated or rewritten
    has_primary_key: bool = False
    schema: str = ""
    table: str = ""
    unique_keys: tuple[tuple[str, ...], ...] = ()  # the primary key first
    forbidden: tuple[str, ...] = ()
    is_partition: bool = False
    has_heirs: bool = False
    is_populated: bool = True  # a materialized view is not until its first REFRESH

    @property
    def key(self) -> tuple[str, ...]:
        is_readable = self.has_primary_key and not set(self.unique_keys[0]) & set(self.forbidden)
        return self.unique_keys[0] if is_readable else ()

    def unique_key_among(self, names: Collection[str]) -> tuple[str, ...]:
        return next((key for key in self.unique_keys if set(key) <= set(names) - set(self.forbidden)), ())

    def proves_unique(self, key: Collection[str]) -> bool:
        return not self.has_heirs and any(set(unique) <= set(key) for unique in self.unique_keys)

    @property
    def unpopulated_warning(self) -> str:
        return f"skipped, as it has not been populated. To load it, first run: REFRESH MATERIALIZED VIEW {self.sql};"

    def grant(self, role: str) -> str:
        return f"GRANT USAGE ON SCHEMA {name(self.schema)} TO {name(role)}; GRANT SELECT ON {self.sql} TO {name(role)};"


class Catalog:
    def __init__(self, session: Session, zone: str) -> None:
        self._session = session
        self._zone = zone

    def relations(self, streams: Collection[str], schemas: Collection[str] | None = None) -> list[Relation]:
        """Those named in `streams`, and all in `schemas`, or in any schema if that is empty."""
        wanted = f"n.nspname || '-' || c.relname = ANY({_array(streams)})"
        if schemas is not None:  # a partition's rows come with its parent's
            wanted += " OR NOT c.relispartition" + (f" AND n.nspname = ANY({_array(schemas)})" if schemas else "")
        found = []
        for oid, schema, table, kind, is_partition, has_heirs, *rest in self._session.rows(
            _RELATIONS.format(wanted=wanted)
        ):
            file, has_primary_key, is_populated, usable, fields, keys = rest
            readable = [field[:-1] for field in fields or () if usable and field[-1]]
            relation = Relation(
                stream=f"{schema}-{table}",
                sql=name(schema, table),
                columns=tuple(Column(field[0], self._kind(*field[1:3]), *field[1:]) for field in readable),
                kind=kind,
                oid=oid,
                file=file,
                has_primary_key=has_primary_key,
                schema=schema,
                table=table,
                unique_keys=tuple(map(tuple, keys or ())),
                forbidden=tuple(field[0] for field in fields or () if not (usable and field[-1])),
                is_partition=is_partition,
                has_heirs=has_heirs,
                is_populated=is_populated,
            )
            found.append(relation)
        return found

    def query(self, stream: str, text: str) -> Relation:
        sql = query_sql(text)
        found = []
        for field in self._session.execute(f"SELECT * FROM {sql} LIMIT 0").description or ():
            is_sized = field.type_code == _NUMERIC and field.precision not in (None, 0xFFFF)
            modifier = (field.precision << 16 | field.scale) + 4 if is_sized else -1
            sql_type = self._session.value(f"SELECT format_type({field.type_code}, nullif({modifier}, -1))")
            kind = self._kind(field.type_code, field.internal_size if field.type_code == _CHAR else modifier)
            found.append(Column(field.name, kind, field.type_code, modifier, sql_type))
        for column, count in Counter(column.name for column in found).items():
            if count > 1:
                raise ConnectorError(f"its query has {count} columns named {column!r}.", "Rename them with AS.")
        return Relation(stream=stream, sql=sql, columns=tuple(found))

    def _kind(self, type_id: int, modifier: int) -> columns.Text:
        if type_id in _INTEGERS:
            return columns.Integer()
        if type_id in _FLOATS:
            return columns.Float()
        if type_id in (_TIMESTAMP, _TIMESTAMPTZ):
            return columns.Timestamp(self._zone if type_id == _TIMESTAMP else None)
        if type_id == _NUMERIC:
            return columns.numeric(modifier)
        if type_id == _MONEY:
            return columns.Money(self._session.value("SELECT scale(0::money::numeric)"))
        if type_id in self._labels:
            return columns.Enumeration(self._labels[type_id])
        if type_id in self._loosely_compared:
            return columns.CaseInsensitiveText() if self._loosely_compared[type_id] else columns.VariableText()
        if type_id in (_INTERVAL, _RECORD, _JSONB) or (type_id == _CHAR and modifier < 0):  # char(n) is always padded
            return columns.VariableText()
        if type_id not in self._derived:
            return {_BOOLEAN: columns.Boolean, _DATE: columns.Date}.get(type_id, columns.Text)()
        base, base_modifier, element, delimiter = self._derived[type_id]
        return self._kind(base, base_modifier) if base else columns.Array(self._kind(element, -1), delimiter)

    @cached_property
    def _labels(self) -> dict[int, list[str]]:
        sql = "SELECT enumtypid::int8, array_agg(enumlabel::text ORDER BY oid) FROM pg_enum GROUP BY 1"
        return dict(self._session.rows(sql))

    @cached_property
    def _loosely_compared(self) -> dict[int, bool]:
        return dict(self._session.rows(_LOOSELY_COMPARED_TYPES))

    @cached_property
    def _derived(self) -> dict[int, tuple[int, int, int, str]]:
        """Domains and arrays."""
        return {row[0]: row[1:] for row in self._session.rows(_DERIVED_TYPES)}


def query_sql(text: str) -> str:
    # The line break ends a comment.
    return f"({text.strip().rstrip(';')}\n) AS query"


def _array(texts: Collection[str]) -> str:
    return f"ARRAY[{', '.join(map(literal, texts))}]::text[]"
