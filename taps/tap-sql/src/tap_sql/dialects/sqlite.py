"""SQLite, whose columns may hold any value, and whose readers may block its writers."""

import re
import sqlite3
import sys
from collections.abc import Collection, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import sqlalchemy
from sqlalchemy import Engine
from sqlalchemy.pool import NullPool

from lakehouse_kit import EPOCH, ConnectorError, ErrorKind
from lakehouse_kit.sql.errors import ConnectError
from lakehouse_kit.sql.resuming import unordered_key_error
from tap_sql import types
from tap_sql.dialects.base import Dialect, in_blocks
from tap_sql.dialects.facts import Consistency, Extent, KeyComparison, ReplicationKey, Route, SharedView
from tap_sql.relation import Column, Relation
from tap_sql.row_hashes import hash_values
from tap_sql.session import Session
from tap_sql.types import ColumnType, Converter

_MAX_ARGUMENTS = 100  # of a function
_JULIAN_DAY_OF_EPOCH = 2_440_587.5
_UNIQUE_INDEXES = """
SELECT i.name, c.name, c.coll FROM pragma_index_list({table}) i, pragma_index_xinfo(i.name) c
WHERE i."unique" AND NOT i.partial AND c.key ORDER BY i.seq DESC, c.seqno
"""


class Sqlite(Dialect):
    default_driver = "pysqlite"
    can_fork = True  # a worker takes no lock
    quoted_text = rf"\[[^]]*]|`[^`]*`|{Dialect.quoted_text}"

    @property
    def _path(self) -> Path:
        return Path((self.url.database or "").removeprefix("file:")).expanduser().resolve()

    def engine(self, route: Route) -> Engine:
        if route.host or not self._path.is_file():
            place = f"{route.host}/{self.url.database or ''}" if route.host else self._path
            remedy = "Write sqlite:///relative/path.db, or with four slashes sqlite:////absolute/path.db."
            raise ConnectError("Grants", f"there is no file {place}.", remedy, kind=ErrorKind.CONFIGURATION)
        self.connect_arguments(route)
        uri = f"{self._path.as_uri()}?mode=ro" + ("&immutable=1" if self.url.query.get("immutable") == "1" else "")
        return sqlalchemy.create_engine("sqlite://", poolclass=NullPool, creator=lambda: self._open(uri))

    def _open(self, uri: str) -> sqlite3.Connection:
        timeout = self.settings.lock_timeout_seconds
        opened = sqlite3.connect(uri, timeout, isolation_level=None, check_same_thread=False, uri=True)
        opened.create_function("lakehouse_hash", -1, hash_values, deterministic=True)
        return opened

    def set_up(self, session: Session) -> None:
        try:
            session.execute("SELECT 1 FROM sqlite_master LIMIT 1")
        except ConnectorError as error:
            kind = error.kind or ErrorKind.CONFIGURATION
            raise ConnectError("Grants", f"{self._path}: {error.cause}", error.remedy, kind=kind) from error

    def begin(self, session: Session) -> Consistency:
        session.execute("BEGIN")
        return Consistency()

    def before_long_read(self, session: Session) -> None:
        """Without WAL a reader blocks all writers, so the tap reads a temporary copy, which takes far less time."""
        if session.value("PRAGMA journal_mode") == "wal":
            return
        session.execute("BEGIN")
        session.execute("SELECT 1 FROM sqlite_master LIMIT 1")  # the copying would wait for a lock with no limit
        original, copy = session.driver, self._open("")  # SQLite makes a private file with no name
        session.run(lambda: original.backup(copy))
        original.close()
        session.driver = copy

    def cancel(self, session: Session) -> None:
        session.driver.interrupt()

    def identities(self, session: Session, address: list[str]) -> list[list[object]]:
        return [["sqlite", str(self._path)]]

    def connect_error(self, error: BaseException) -> ConnectError:
        return ConnectError("Grants", f"{self._path} cannot be opened ({error}).", "Check the file's permissions.")

    def query_error(self, error: BaseException) -> ConnectorError:
        if found := re.match(r"Could not decode to UTF-8 column ('.*?') with", str(error)):  # the rest is the value
            remedy = "Read it with CAST(… AS BLOB) in a query, or deselect it."
            return ConnectorError(f"a value of {found[1]} is not valid UTF-8.", remedy, kind=ErrorKind.DATA_REJECTED)
        remedies = {
            "not a database|malformed": "Check that it is a whole SQLite file, and not encrypted.",
            "disk is full": "Make room in SQLITE_TMPDIR for a copy of it, or set its journal_mode to WAL.",
            "readonly database|unable to open": "Let the tap's user write in its folder, as SQLite needs for WAL.",
        }
        for remedy in (remedy for pattern, remedy in remedies.items() if re.search(pattern, str(error))):
            return ConnectorError(f"SQLite says: {error}.", remedy)
        return super().query_error(error)

    def schemas(self, session: Session) -> list[str]:
        return ["main"]

    def tables(self, session: Session, schema: str) -> list[str]:
        sql = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY 1"
        return [name for (name,) in session.rows(sql)]

    def relations(self, session: Session, schema: str, tables: Collection[str]) -> list[Relation]:
        views = {name for (name,) in session.rows("SELECT name FROM sqlite_master WHERE type = 'view'")}
        return [self._relation(session, table, is_view=table in views) for table in tables]

    def _relation(self, session: Session, table: str, *, is_view: bool) -> Relation:
        fields = self._fields(session, table, "main")
        key = tuple(name for name, _, _, position in sorted(fields, key=lambda field: field[3]) if position)
        indexes: dict[str, tuple[str, ...]] = {}
        for index, name, _ in session.rows(_UNIQUE_INDEXES.format(table=self.literal(table))):
            indexes[index] = (*indexes.get(index, ()), name)
        row_id = () if key in indexes.values() else key  # any other primary key may hold NULL
        columns = tuple(self._column(name, kind, bool(filled) or name in row_id) for name, kind, filled, _ in fields)
        never_null = {column.name for column in columns if column.is_not_null}
        unique_keys = tuple(filter(None, (key, *(one for one in indexes.values() if set(one) <= never_null))))
        names, flags = (f"main-{table}", self.quote(table)), {"has_primary_key": bool(key), "is_view": is_view}
        return Relation(*names, columns, (), unique_keys, "main", table, **flags)  # type: ignore[arg-type]

    def query_relation(self, session: Session, stream: str, query: str) -> Relation:
        """Only a view tells the declared types of a query's columns. A temporary one is not in the file."""
        source = f"({query}\n) q"
        session.execute(f"CREATE TEMP VIEW lakehouse_query AS SELECT * FROM {source}")
        fields = self._fields(session, "lakehouse_query", "temp")
        session.execute("DROP VIEW temp.lakehouse_query")
        return Relation(stream, source, tuple(self._column(name, kind) for name, kind, _, _ in fields))

    def _fields(self, session: Session, table: str, schema: str) -> list[tuple[Any, ...]]:
        source = f"pragma_table_xinfo({self.literal(table)}, '{schema}')"
        return session.rows(f'SELECT name, type, "notnull", pk FROM {source} WHERE hidden <> 1')

    def _column(self, name: str, declared: str, is_not_null: bool = False) -> Column:
        return Column(name, self._type(declared.upper()), declared or "ANY", is_not_null)

    def _type(self, declared: str) -> ColumnType:
        """The order of the tests is that of SQLite's rules for a column's affinity."""
        if size := re.fullmatch(r"(?:DEC|DECIMAL|NUMERIC|NUMBER) *\( *([1-9]\d*) *(?:, *(\d+) *)?\)", declared):
            return types.decimal(int(size[1]), int(size[2] or 0))
        by_pattern = {
            "INT": types.INTEGER,
            "CHAR|CLOB|TEXT": types.TEXT,
            "REAL|FLOA|DOUB": types.FLOAT,
            "^BOOL": types.BOOLEAN,
            "^DATE$": types.DATE,
            "DATETIME|TIMESTAMP": replace(types.timestamp(self.settings.source_timezone), keeps_distinct=False),
            "^JSON$": types.JSON,
            "^DEC|^NUM": types.DECIMAL_TEXT,
        }
        untyped = replace(types.INFERRED, keeps_distinct=False)  # it may hold both 1 and '1'
        return next((kind for pattern, kind in by_pattern.items() if re.search(pattern, declared)), untyped)

    def quote(self, *names: str) -> str:
        """SQLite takes an unknown name in double quotes for a string."""
        return ".".join("`" + name.replace("`", "``") + "`" for name in names)

    def read(self, session: Session, sql: str, converter: Converter) -> Generator[pa.RecordBatch, None, None]:
        yield from in_blocks(session.driver.execute(sql).fetchmany, converter)

    def extent(self, session: Session, relation: Relation) -> Extent | None:
        """Outside WAL mode the tap reads a copy with no name, which no worker can open."""
        if session.value("PRAGMA journal_mode") != "wal":
            return None
        rows, names = session.value(self.select(self.count, relation.sql)), list(map(self.quote, relation.column_names))
        lengths, first_rows = (f"AVG(LENGTH({name}))" for name in names), self.select("*", relation.sql, limit=100)
        (averages,) = session.rows(self.select(", ".join(lengths), f"({first_rows})"))
        key = None
        with suppress(ConnectorError):  # a table WITHOUT ROWID has none
            session.execute(self.select("_rowid_", relation.sql, "1 = 0"))
            key = None if "`_rowid_`" in map(str.lower, names) else "_rowid_"
        return Extent(int(rows * sum(filter(None, averages))), rows, key)

    def share_view(self, session: Session, relation: Relation) -> SharedView | None:
        """While the tap reads with an empty log, no checkpoint can change the file. So workers read the file alone."""
        log = Path(f"{self._path}-wal")
        if log.exists() and log.stat().st_size:
            return None
        alone = {"sqlalchemy_url": "sqlite://?immutable=1", "database": str(self._path)}
        return SharedView(self._file_version(), sys.maxsize, alone)

    def join_view(self, session: Session, name: str, relation: Relation) -> bool:
        return self._file_version() == name  # another file may have taken its name

    def _file_version(self) -> str:
        status = self._path.stat()
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"

    def replication_key(self, session: Session, relation: Relation, column: Column) -> ReplicationKey:
        key = self._normalized_key(session, relation, column)
        return replace(key, hash=f"lakehouse_hash({key.sql})")

    def _normalized_key(self, session: Session, relation: Relation, column: Column) -> ReplicationKey:
        """A time may be text in any ISO form, Unix seconds or a Julian day. Any other value is read on every run."""
        key = super().replication_key(session, relation, column)
        if key.family not in ("text", "date", "timestamp"):
            return replace(key, sql=f"CASE WHEN {key.sql} <= 1e38 THEN {key.sql} END", literal=str)
        time = f"coalesce(julianday({key.sql}), julianday({key.sql}, 'unixepoch'))"
        has_times = session.rows(self.select("1", relation.sql, f"{time} IS NOT NULL", 1))
        if not has_times and session.rows(self.select("1", relation.sql, f"{key.sql} <> ''", 1)):
            raise unordered_key_error(column)
        if key.family == "date":
            return ReplicationKey(f"date({time})", "date", lambda day: f"'{day}'")
        return ReplicationKey(time, "timestamp", lambda value: f"julianday('{value}')", _from_julian_day)

    def row_hash(self, columns: Sequence[Column]) -> str:
        names = [self.quote(column.name) for column in columns]
        while len(names) > _MAX_ARGUMENTS:
            names = [*names[_MAX_ARGUMENTS:], f"lakehouse_hash({', '.join(names[:_MAX_ARGUMENTS])})"]
        return f"lakehouse_hash({', '.join(names)})"

    def evaluated_once(self, select: str) -> str:
        return f"{select} LIMIT -1 OFFSET 0"

    def key_comparison(self, session: Session, relation: Relation, column: Column) -> KeyComparison:
        """An index may have another collation than its column."""
        indexed = session.rows(_UNIQUE_INDEXES.format(table=self.literal(relation.table)))
        if collations := {collation.upper() for _, name, collation in indexed if name == column.name}:
            return KeyComparison(collations == {"NOCASE"}, collations == {"RTRIM"})
        return super().key_comparison(session, relation, column)


def _from_julian_day(day: float) -> datetime:
    """SQLite counts whole milliseconds."""
    return EPOCH.replace(tzinfo=None) + timedelta(milliseconds=round((day - _JULIAN_DAY_OF_EPOCH) * 86_400_000))
