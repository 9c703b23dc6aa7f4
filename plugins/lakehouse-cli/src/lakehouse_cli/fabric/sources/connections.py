"""Converts a database's connection. What the export lacks comes from a variable."""

import re

from lakehouse_cli.fabric.json_values import Json, only_set
from lakehouse_cli.fabric.pipelines.copies import Copy
from lakehouse_cli.fabric.pipelines.expressions import has_placeholder
from lakehouse_cli.fabric.pipelines.sql import MYSQL, ORACLE, POSTGRES, SQL_SERVER, Dialect
from lakehouse_cli.fabric.secrets import Secrets
from lakehouse_cli.project.variables import variable_name

_NAMES = {
    "host": ("server", "host", "data source"),
    "port": ("port",),
    "user": ("username", "uid", "user id", "user"),
    "database": ("database", "initial catalog"),
}
_PROPERTIES = ("server", "port", "username", "userName", "database", "sslMode", "encrypt", "trustServerCertificate")
_SSL_MODES = {
    POSTGRES: ("disable", "allow", "prefer", "require", "verify-ca", "verify-full"),
    MYSQL: ("disable", "prefer", "require", "verify-ca", "verify-full"),
}
_ADDRESS = re.compile(r"(?:tcp:)?([\w.\\-]+)(?:\s*,\s*([0-9]{1,5}))?")
_GUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def connection(copy: Copy, dialect: Dialect, variables: Secrets) -> Json:
    """`variables` is shared by the whole import, so that the user gives each connection once."""
    given = _properties(copy)
    found = {setting: next(filter(None, map(given.get, names)), "") for setting, names in _NAMES.items()}
    database = copy.source.database or found["database"]
    config: Json = {"database": database}
    config["auth"] = _entra(copy)
    address = _ADDRESS.fullmatch(found["host"])
    port = (address and address[2]) or found["port"]
    is_port = not port or (port.isascii() and port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536)
    if address and is_port and dialect is not ORACLE:
        # With a URL there is no dialect, so that the tap fails if the variable is unset, and tries no default host.
        config["dialect"] = None if dialect is POSTGRES else dialect.scheme
        config |= {"host": address[1], "port": port and int(port), "user": found["user"]}
        config["ssl_mode"] = _ssl_mode(given, dialect)
        wanted = ("user", "database") if dialect is POSTGRES or not config["auth"] else ("database",)
        copy.needs |= {
            name: f"the connection's {name}, which is not in the export" for name in wanted if not config[name]
        }
        copy.needs |= {} if config["auth"] else {"password": "the database's password"}
    else:
        config["sqlalchemy_url"] = _url_variable(copy, dialect, database, variables)
    if not config.get("ssl_mode"):
        remedy = (
            "For a self-signed server, set ssl_mode: require"
            if dialect is SQL_SERVER
            else "Set ssl_mode to require TLS"
        )
        copy.warnings.append(f"Its connection's TLS mode is not carried over. {remedy}.")
    return only_set(config)


def _properties(copy: Copy) -> dict[str, str]:
    service = copy.source.service
    given = {name.lower(): text for name in _PROPERTIES if (text := service.text_if_known(name))}
    # A connection string is not taken apart if it has quotes, inside which a password could pass for a setting.
    if not re.search(r"""["'{]""", text := service.text_if_known("connectionString")):
        pairs = (pair.partition("=") for pair in text.split(";"))
        given |= {name.strip().lower(): value.strip() for name, _, value in pairs}
    return {name: value for name, value in given.items() if not has_placeholder(value)}


def _url_variable(copy: Copy, dialect: Dialect, database: str, variables: Secrets) -> str:
    name = copy.source.connection
    is_shown = re.fullmatch(r"[\w-]+", name)  # an expression or an argument may hold a secret
    path = "?service_name=NAME" if dialect is ORACLE else database or "DATABASE"
    meaning = f"the URL of the connection{f' {name}' if is_shown else ''}, whose address is not in the export"
    short = name[:8] if _GUID.fullmatch(name) else name if is_shown else ""
    variable = variable_name(f"connection {short} {database}")
    # With no name, nothing shows that another activity has the same connection.
    identity = name or str(id(copy.secrets))
    return variables.variable(variable, f"{meaning}, as in {dialect.scheme}://USER:PASSWORD@HOST/{path}", identity)


def _ssl_mode(given: dict[str, str], dialect: Dialect) -> str | None:
    if dialect is SQL_SERVER and given.get("encrypt", "").lower() in ("true", "mandatory", "strict"):
        return "require" if given.get("trustservercertificate", "").lower() == "true" else "verify-full"
    return {str(number): mode for number, mode in enumerate(_SSL_MODES.get(dialect, ()))}.get(given.get("sslmode", ""))


def _entra(copy: Copy) -> Json | None:
    service = copy.source.service
    kind, ids = (
        service.text_if_known("authenticationType"),
        list(map(service.text_if_known, ("tenant", "servicePrincipalId"))),
    )
    if copy.source_type == "FabricSqlDatabaseSource":
        copy.warnings.append(
            "A SQL database in Fabric takes only Entra ID, so auth signs in as this machine or `az` does."
        )
        return {"type": "default"}
    if "ManagedIdentity" in kind:
        copy.warnings.append(
            "It signed in as the factory. Here it signs in as this machine or `az` does: grant that access."
        )
        return {"type": "default"}
    if kind == "ServicePrincipal":
        auth = {
            name: value for name, value in zip(("tenant_id", "client_id"), ids, strict=True) if _GUID.fullmatch(value)
        }
        missing = [name for name in ("tenant_id", "client_id", "client_secret") if name not in auth]
        copy.needs |= {f"auth.{name}": f"the service principal's {name.replace('_', ' ')}" for name in missing}
        return {"type": "service_principal"} | auth
    if kind == "Windows":
        copy.warnings.append("The tap has no Windows sign-in. Give it a SQL login.")
    return None
