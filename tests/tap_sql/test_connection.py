"""Bad connection settings, drivers, TLS and the tunnel."""

import socket
import sys

import pytest
from sqlalchemy import make_url

from lakehouse_kit import ConnectorError
from tap_sql.connection import SessionFactory
from tap_sql.settings import TapSettings
from tests.support.database import PASSWORD, catalog_of, closed_port
from tests.support.programs import json_file, run


def connect(**settings):
    sessions = SessionFactory(TapSettings(**settings))
    try:
        sessions.session()
    finally:
        sessions.close()


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("Server=127.0.0.1;Password=hunter2", "not of the form"),
        ("jdbc:postgresql://127.0.0.1/shop?password=hunter2", "not of the form"),
        ("postgresql://u:hunter2@hunter2@127.0.0.1:{port}/shop", "%40"),
        ("postgresql://u:hunter2@127.0.0.1:port/shop", "not of the form"),
        ("postgress://u:hunter2@127.0.0.1:{port}/shop", "knows no dialect 'postgress'"),
        ("oracle+oracledb://u:hunter2@127.0.0.1:{port}/shop", "driver for oracle.oracledb is missing"),
        ("postgres://u:hunter2@127.0.0.1:{port}/shop", "Network: .*refused"),
        ("sqlite://shop.db", "no file shop.db.*four slashes"),
    ],
)
def test_a_bad_url_gets_its_remedy_and_is_not_repeated(url, words):
    with closed_port() as port, pytest.raises(ConnectorError, match=words) as raised:
        connect(sqlalchemy_url=url.format(port=port))
    assert "hunter2" not in str(raised.value)
    assert raised.value.kind == ("source_unavailable" if "refused" in words else "configuration")


@pytest.mark.parametrize("dialect", ["postgresql", "mariadb"])
def test_audit_log_has_the_kind_of_each_failure(request, dialect, lakehouse):
    source = request.getfixturevalue(dialect)
    url, catalog = make_url(source.config["sqlalchemy_url"]), catalog_of("typo")
    with closed_port() as port:
        for given in url.set(port=port), url.set(password="wr0ng-one"), url:
            settings = {"sqlalchemy_url": given.render_as_string(hide_password=False)}
            source.load(fails=True, catalog=catalog, streams={"typo": {"query": "SELECT no_such_column"}}, **settings)
    assert [row["error_kind"] for row in lakehouse.audit()] == ["source_unavailable", "access_denied", "configuration"]


def test_a_missing_driver_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg2", None)
    with closed_port() as port, pytest.raises(ConnectorError, match=r"tap-sql\[postgres\]@"):
        connect(dialect="postgresql", host="127.0.0.1", port=port)


def test_a_pymysql_that_would_ignore_ssl_mode_is_refused(monkeypatch):
    monkeypatch.setattr("pymysql.VERSION", (1, 1, 1, "final", 1))
    monkeypatch.delitem(sys.modules, "tap_sql.dialects.mysql.connection", raising=False)
    with closed_port() as port, pytest.raises(ConnectorError, match=r"older than.*tap-sql\[mysql\]@"):
        connect(dialect="mysql", host="127.0.0.1", port=port)


def test_a_server_that_never_answers_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(ConnectorError, match="Network"):
        connect(dialect="postgresql", host="127.0.0.1", port=mute.getsockname()[1], connect_timeout_seconds=1)


def test_test_reports_what_it_can_without_signing_in(postgresql):
    place = {name: postgresql.database.config[name] for name in ("host", "port", "user", "database")}
    settings = {"sqlalchemy_url": None, "dialect": "postgresql", **place}
    wrong = postgresql.run("--test", **settings, password="wr0ng-one").failed("Password").failed("yet: Grants")
    assert "wr0ng-one" not in wrong.log
    postgresql.run("--test", **settings, password=PASSWORD).failed("sees no table")


def test_the_tunnel_carries_verified_tls(secured, keys, sshd, tmp_path):
    def read(authority):
        config = {name: value for name, value in secured.config.items() if name != "replication_slot_name"}
        config |= {"dialect": "postgresql", "host": "localhost", "ssh_tunnel": sshd[1]}
        config["ssl_certificate_authority"] = (keys / authority).read_text()
        return run([sys.executable, "-m", "tap_sql", "--config", json_file(tmp_path, config)])

    assert read("server.crt").ok().records == [{"id": 1, "ssl": True}]
    read("other.crt").failed("TLS", "verify failed")


def test_the_postgresql_tap_loads_no_sqlalchemy():
    probe = "import sys, tap_inventory_postgres.tap; sys.exit('sqlalchemy' in sys.modules)"
    run([sys.executable, "-c", probe]).ok()
