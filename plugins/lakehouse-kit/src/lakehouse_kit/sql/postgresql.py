"""What any tap must know of PostgreSQL to read exact values from a whole snapshot. It does no I/O."""

from lakehouse_kit.errors import ErrorKind
from lakehouse_kit.sql.settings import DatabaseSettings

ENTRA_SCOPE = "https://ossrdbms-aad.database.windows.net/.default"
ROW_SECURITY_REMEDY = "Give the role BYPASSRLS, or set allow_row_security: true."

#: Names a table that this transaction has locked, and that has been replaced since its snapshot.
#: TRUNCATE, a rewriting ALTER TABLE and a swap of names ignore snapshots: to an older one, the table looks empty.
#: pg_class is read as of the snapshot, but the two functions see the present.
REPLACED_TABLE = """
SELECT l.relation::regclass::text FROM pg_locks l
LEFT JOIN pg_class c ON c.oid = l.relation LEFT JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE l.pid = pg_backend_pid() AND l.locktype = 'relation' AND l.relation >= 16384 AND (
    c.oid IS NULL OR c.relkind NOT IN ('i', 'I') AND (
        c.relfilenode <> 0 AND c.relfilenode <> pg_relation_filenode(c.oid)
        OR ARRAY[n.nspname, c.relname]::text[] COLLATE "default"
            <> (pg_identify_object_as_address('pg_class'::regclass, c.oid, 0)).object_names))
"""

# The taps' parsers rely on them.
_OUTPUT_FORMATS = {"DateStyle": "ISO", "IntervalStyle": "iso_8601", "extra_float_digits": "3", "bytea_output": "hex"}
# By SQLSTATE, or by its class.
_ERROR_KINDS = {
    **dict.fromkeys(("08", "40", "53", "57", "58", "55P03", "55006"), ErrorKind.SOURCE_UNAVAILABLE),
    **dict.fromkeys(("28", "42501"), ErrorKind.ACCESS_DENIED),
    **dict.fromkeys(("0A", "3D", "3F", "42", "25006", "53400"), ErrorKind.CONFIGURATION),
    "22": ErrorKind.DATA_REJECTED,
}


def error_kind(sqlstate: str) -> ErrorKind | None:
    return _ERROR_KINDS.get(sqlstate) or _ERROR_KINDS.get(sqlstate[:2])


def session_settings(settings: DatabaseSettings, version: int) -> dict[str, str]:
    """Like pg_dump, a tap lifts the timeouts that a server or a role sets for the application's queries."""
    timeouts = ["statement_timeout", "idle_in_transaction_session_timeout"]
    timeouts += ["transaction_timeout"] if version >= 17 else []
    return {
        **dict.fromkeys(timeouts, "0"),
        **_OUTPUT_FORMATS,
        "TimeZone": settings.source_timezone,
        "row_security": "on" if settings.allow_row_security else "off",  # off refuses, and hides nothing
        "lock_timeout": f"{settings.lock_timeout_seconds}s",
        "jit": "off",
    }
