"""The audit log says whether a failure is worth a retry."""

from tests.support.database import BLOCKED, catalog_of, closed_port
from tests.support.programs import finish


def test_server_that_is_down_a_wrong_password_and_a_wrong_database(database, lakehouse):
    with closed_port() as port:
        for wrong in {"port": port}, {"password": "wr0ng-one"}, {"database": "typo"}:
            database.load(fails=True, catalog=catalog_of("public-items"), **wrong)
    assert [row["error_kind"] for row in lakehouse.audit()] == ["source_unavailable", "access_denied", "configuration"]


def test_missing_right_a_wrong_filter_and_a_dropped_connection(database, lakehouse):
    database.sql(f"CREATE TABLE a (id int); CREATE TABLE b (id int); REVOKE SELECT ON a FROM {database.role}")
    database.sql("SELECT pg_advisory_lock(1)")
    streams = {"public-b": {"where": "typo > 0"}, "c": {"query": "SELECT 1 AS id FROM pg_advisory_lock(1)"}}
    tap = database.start(catalog=catalog_of("public-a", "public-b", "c"), streams=streams)
    database.sql("SELECT pg_terminate_backend(%s)", database.wait_until(BLOCKED))
    lakehouse.load(finish(tap).out).failed()
    kinds = {row["stream"]: row["error_kind"] for row in lakehouse.audit()}
    assert kinds == {"public-a": "access_denied", "public-b": "configuration", "c": "source_unavailable"}
