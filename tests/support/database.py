"""A database of a test's own, and tap-inventory-postgres reading it as a role that can only read."""

import json
import socket
import subprocess
import uuid
from contextlib import closing, contextmanager
from dataclasses import replace
from urllib.parse import quote

import psycopg2

from tests.support.programs import BIN, PIPES, json_file, run, wait_for

PASSWORD = "s3cr3t/p@ss word"
COPYING, BLOCKED = "query ~ '(^|; )COPY '", "wait_event_type = 'Lock'"
BATCH = {"batch_config": {"encoding": {"format": "parquet"}}}
LOG = {"default_replication_method": "LOG_BASED"}


class Database:
    def __init__(self, server, folder, lakehouse, options=""):
        self._options = options
        self.name = self.role = f"t{uuid.uuid4().hex[:12]}"
        self.server, self.folder, self.lakehouse = replace(server, database=self.name), folder, lakehouse
        self._main, self._connections, self.state = server, [], None

    def __enter__(self):
        self._administer(
            f"CREATE DATABASE {self.name} {self._options}", f"CREATE ROLE {self.role} LOGIN PASSWORD '{PASSWORD}'"
        )
        self._admin = self.session()
        self.sql(f"ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {self.role}")
        return self

    def __exit__(self, *_):
        for connection in self._connections:
            connection.close()
        # FORCE would not do: it refuses while the server's side of a finished run still holds a slot.
        ending = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{self.name}'"
        holding = f"SELECT true FROM pg_replication_slots WHERE database = '{self.name}' AND active"
        wait_for(lambda: not self._administer(f"{ending} UNION ALL {holding}"), "its sessions to end")
        self._administer(f"DROP DATABASE {self.name}")

    def _administer(self, *statements):
        with closing(psycopg2.connect(self._main.url)) as connection:
            connection.autocommit = True
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement)
            return cursor.description and cursor.fetchall()

    def session(self, **parameters):
        """The administrator's, as a function from SQL to rows."""
        self._connections.append(connection := psycopg2.connect(self.server.url, **parameters))
        connection.autocommit = True

        def sql(statements, *values):
            cursor = connection.cursor()
            cursor.execute(statements, values or None)
            return cursor.fetchall() if cursor.description is not None else None

        return sql

    def sql(self, statements, *values):
        return self._admin(statements, *values)

    def wait_until(self, activity):
        """The server process of the tap, once pg_stat_activity says this of it."""
        sql = f"SELECT pid FROM pg_stat_activity WHERE usename = '{self.role}' AND state = 'active' AND {activity}"
        return wait_for(lambda: self.sql(sql), activity)[0][0]

    @property
    def config(self):
        place = {"host": self.server.host, "port": self.server.port, "database": self.name}
        return place | {"user": self.role, "password": PASSWORD, "replication_slot_name": self.name}

    @property
    def url(self):
        return replace(self.server, user=self.role, password=quote(PASSWORD, safe="")).url

    def command(self, *args, catalog=None, **settings):
        files = {"--config": self.config | settings, "--state": self.state, "--catalog": catalog}
        options = [part for name, value in files.items() if value for part in (name, json_file(self.folder, value))]
        return [BIN / "tap-inventory-postgres", *options, *args]

    def run(self, *args, **settings):
        return run(self.command(*args, **settings), env={"TMPDIR": str(self.folder)})

    def start(self, **settings):
        return subprocess.Popen(self.command(**settings), **PIPES, bufsize=0)

    def discover(self, **settings):
        return json.loads(self.run("--discover", **settings).ok().out)

    def load(self, *, fails=False, target=None, **settings):
        """Run the tap, then the target, and keep the state. Return the tap's result."""
        result = self.run(**settings)
        loaded = self.lakehouse.load(result.out, **target or {})
        if not fails:
            result.ok(), loaded.ok()
        self.keep_state(loaded.out)
        return result

    def keep_state(self, printed):
        if lines := printed.split(b"\n")[:-1]:
            self.state = json.loads(lines[-1])


@contextmanager
def closed_port():
    """It stays bound, so that no other test's server can take it."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def catalog_of(*streams):
    """One that selects these, without a run of discovery."""
    selected = [{"breadcrumb": [], "metadata": {"selected": True}}]
    return {
        "streams": [{"tap_stream_id": name, "schema": {"properties": {}}, "metadata": selected} for name in streams]
    }


def metadata(catalog, stream, column=None):
    (entry,) = (entry for entry in catalog["streams"] if entry["tap_stream_id"] == stream)
    breadcrumb = ["properties", column] if column else []
    return next(item["metadata"] for item in entry["metadata"] if item["breadcrumb"] == breadcrumb)


def select_all(catalog, replication_keys):
    """Select every stream of another project's catalog. Those with a replication key are incremental."""
    for stream in catalog["streams"]:
        key = replication_keys.get(stream["tap_stream_id"])
        method = "INCREMENTAL" if key else "FULL_TABLE"
        stream |= {"replication_method": method, "replication_key": key}
        root = metadata(catalog, stream["tap_stream_id"])
        root |= {"selected": True, "replication-method": method, "replication-key": key}
    return catalog
