"""Applies the TLS options of a URL, as hosting providers print them and as PyMySQL spells them, and refuses others."""

from sqlalchemy import URL

from lakehouse_kit import ErrorKind
from lakehouse_kit.sql.errors import ConnectError
from tap_sql.dialects.facts import Route

_MODES = {"disabled": "disable", "preferred": "prefer", "required": "require", "verify_identity": "verify-full"}
_MODES |= {mode.replace("-", "_"): mode for mode in ("disable", "prefer", "require", "verify-ca", "verify-full")}
_TLS_OPTIONS = ("sslmode", "sslca", "sslcert", "sslkey")


def with_url_options(route: Route, url: URL) -> Route:
    """Return the route with the URL's TLS options, where the settings leave those open."""
    options = {_plain(name): values[-1] for name, values in url.normalized_query.items()}
    if unknown := [
        name for name in url.query if _plain(name) not in (*_TLS_OPTIONS, "charset") and name != "unix_socket"
    ]:
        cause = f"sqlalchemy_url has options that are not supported: {', '.join(map(repr, unknown))}."
        raise ConnectError("Network", cause, _remedy(" ".join(unknown).lower()), kind=ErrorKind.CONFIGURATION)
    mode, authority, certificate, key = map(options.get, _TLS_OPTIONS)
    if mode and not (mode := _MODES.get(mode.lower().replace("-", "_"))):
        remedy = "Use DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY."
        raise ConnectError("TLS", "the ssl-mode in sqlalchemy_url is unknown.", remedy)
    return route._replace(
        ssl_mode=route.ssl_mode or mode or ("verify-full" if authority else None),
        certificate_authority=route.certificate_authority or authority,
        client_certificate=route.client_certificate or certificate,
        client_key=route.client_key or key,
    )


def _plain(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def _remedy(names: str) -> str:
    """To only remove such an option would turn off what it was for."""
    instead = {
        "set ssl_mode for TLS": any(word in names for word in ("ssl", "tls", "certificate")),
        "set user and password": any(word in names for word in ("user", "pass")),
        "set source_timezone for the zone": "timezone" in names,
    }
    return ", and ".join(["Remove them", *(advice for advice, fits in instead.items() if fits)]) + "."
