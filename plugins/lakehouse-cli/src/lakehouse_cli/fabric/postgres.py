"""Converts a PostgreSQL source to the config of tap-inventory-postgres."""

import re

from lakehouse_cli.fabric.copies import Copy
from lakehouse_cli.fabric.exports import Json, part
from lakehouse_cli.fabric.expressions import UnsupportedError
from lakehouse_cli.tables.sql import quoted

TAP = "tap-inventory-postgres"
SETTINGS = ("host", "port", "user", "database")
SECRETS = ("password",)

_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_NAMES = {"host": ("server", "host"), "user": ("username", "uid", "user id")}
_PLAIN = re.compile(r"[\w ]+")


def extractor(copy: Copy) -> tuple[str, Json]:
    """Return the stream's name, and the plugin's keys."""
    source = copy.source
    config = _connection(copy) | {"batch_config": {"encoding": {"format": "parquet"}}}
    query = source.activity.text("query").rstrip("; \t\r\n")
    schema, table = _table(copy)
    if not (query or table):
        raise UnsupportedError("its source names neither a table nor a query")
    pairs = [(part(mapping, "source").get("name"), part(mapping, "sink").get("name")) for mapping in copy.mappings]
    if not all(old and new for old, new in pairs):
        raise UnsupportedError("its mapping has a column with no name")
    types = ({part(mapping, side).get("type") for side in ("source", "sink")} for mapping in copy.mappings)
    if any(len(pair - {None}) > 1 for pair in types):
        copy.warnings.append("The mapping's type conversions are not carried over: columns keep the source's types.")
    columns = [(str(old), str(new)) for old, new in pairs]
    is_plain = all(map(_PLAIN.fullmatch, (schema, table, *(old for old, _ in columns))))
    if not query and is_plain and all(old == new for old, new in columns):
        stream = f"{schema}-{table}"
        select = [f"{stream}.{name}" for name in [old for old, _ in columns] or ["*"]]
        return stream, {"config": config | {"filter_schemas": [schema]}, "select": select}
    query = copy.secrets.query(query)
    if columns or not query:
        picked = ", ".join(quoted(old) + ("" if old == new else f" AS {quoted(new)}") for old, new in columns) or "*"
        rows = f"(\n{query}\n) AS source" if query else f"{quoted(schema)}.{quoted(table)}"
        query = f"SELECT {picked} FROM {rows}"
    return copy.name, {"config": config | {"streams": {copy.name: {"query": query}}}, "select": [f"{copy.name}.*"]}


def _table(copy: Copy) -> tuple[str, str]:
    dataset = copy.source.dataset
    schema, table = dataset.text("schema"), dataset.text("table")
    if not table:  # older datasets have both in one
        schema, _, table = dataset.text("tableName").rpartition(".")
    return schema.strip('"') or "public", table.strip('"')


def _connection(copy: Copy) -> Json:
    service = copy.source.service
    given = {name: service.text(name) for name in ("server", "port", "username", "database")}
    # A connection string is not taken apart if it has quotes, inside which a password could pass for a setting.
    if isinstance(text := service.raw("connectionString"), str) and not re.search(r"""["'{]""", text):
        pairs = (pair.partition("=") for pair in text.split(";"))
        given |= {name.strip().lower(): value.strip() for name, _, value in pairs}
    config: Json = {}
    for setting in SETTINGS:
        if value := next(filter(None, map(given.get, _NAMES.get(setting, [setting]))), None):
            config[setting] = int(value) if setting == "port" and value.isdecimal() else value
        elif setting != "port":
            copy.secrets.need(setting, f"the database connection's {setting}, which is not in the export")
    copy.secrets.need("password", "the database's password")
    if (mode := service.text("sslMode")) in map(str, range(len(_SSL_MODES))):
        config["ssl_mode"] = _SSL_MODES[int(mode)]
    else:
        copy.warnings.append("Its connection's TLS mode is not carried over. Set ssl_mode to require TLS.")
    return config
