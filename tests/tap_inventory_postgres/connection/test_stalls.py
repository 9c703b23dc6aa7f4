"""A link that stays open and forwards nothing. In this process, so that a minute's patience can be cut short."""

import socket
import threading
from contextlib import ExitStack, closing, suppress

import pyarrow as pa
import pytest

from lakehouse_kit import ConnectorError, in_background
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.settings import TapSettings
from tap_inventory_postgres.snapshot.copy import copy
from tests.support.database import BLOCKED
from tests.support.programs import wait_for


@pytest.fixture
def sessions(database):
    """Through a proxy that forwards nothing more on a connection once the tap has said `hush` on it."""

    def pump(source, sink, hushed):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                is_open = not hushed.is_set()
                if b"hush" in data:
                    hushed.set()
                if is_open:
                    sink.sendall(data)

    def accept():
        with suppress(OSError):
            while near := stack.enter_context(listener.accept()[0]):
                far = stack.enter_context(socket.create_connection(("127.0.0.1", database.server.port)))
                hushed = threading.Event()
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=(*ends, hushed), daemon=True).start()

    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        threading.Thread(target=accept, daemon=True).start()
        settings = TapSettings(**database.config | {"port": listener.getsockname()[1], "ssl_mode": "disable"})
        yield stack.enter_context(closing(SessionFactory(settings)))


def test_silent_link_is_given_up_but_a_slow_query_is_not(database, sessions, monkeypatch):
    slow, silent = sessions.session(), sessions.session()
    backend = silent.value("SELECT pg_backend_pid()")
    database.sql("SELECT pg_advisory_lock(1)")
    monkeypatch.setattr("tap_inventory_postgres.connection.session.STALL_SECONDS", 0)
    waiting = in_background(lambda: slow.value("SELECT 'done' FROM pg_advisory_lock(1)"))
    database.wait_until(BLOCKED)
    with pytest.raises(ConnectorError, match="went silent") as raised:
        list(copy(silent, "(SELECT 'hush')", lambda: [pa.string()]))
    assert raised.value.kind == "source_unavailable"
    wait_for(lambda: not database.sql("SELECT FROM pg_stat_activity WHERE pid = %s", backend), "its locks to go")
    assert slow.may_be_working()
    database.sql("SELECT pg_advisory_unlock(1)")
    assert waiting.result() == "done"
