"""Turns a URL or a connection string into a source. No error here quotes it, since it may hold a secret."""

import re
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote

from lakehouse_cli.new_project.connectors import EVENTHUB, POSTGRES, REST, SQL
from lakehouse_cli.new_project.source import PROJECT_ROOT, Secret, Source, secret_unless_reference
from lakehouse_cli.project.variables import OPAQUE_KEY
from lakehouse_kit import ConnectorError, add_secret
from lakehouse_kit.config.credentials import credentials_in
from lakehouse_kit.secrets import may_be_secret

MAX_LENGTH = 8000
_FORMS = (
    "Give one like postgresql://user@host/database, mysql://…, mssql://…, sqlite:///file.db, https://host/path "
    "or Endpoint=sb://…"
)
_HOST = r"(?:\[[\w:.%]+\]|[\w.%\\-]*)(?::\d+)?"
# SQL Server has `tcp:host,1433`, and PostgreSQL a list of hosts.
_AFTER_USER = rf"(?P<host>(?:tcp:)?{_HOST}(?:,{_HOST})*)"
_DATABASE = re.compile(rf"{_AFTER_USER}(?P<path>/[^?@]*)?(?:\?(?P<query>[^@=]*(?:=.*)?))?")
_ENDPOINT = re.compile(rf"{_AFTER_USER}(?P<path>/[^?#]*)?(?:\?(?P<query>[^#]*))?(?:#[^@]*)?")
_FILE_DATABASES = ("sqlite", "duckdb")


class _Url(NamedTuple):
    user: str
    password: str
    host: str
    path: str
    query: str

    @property
    def params(self) -> list[tuple[str, str]]:
        return parse_qsl(self.query, keep_blank_values=True, errors="strict")


def parse(text: str, root: Path, *, has_auth: bool = False) -> Source:
    """`has_auth` says that the user will set an API's `auth`."""
    text = text.strip().lstrip("\ufeff")
    if len(text) > MAX_LENGTH or not text.isprintable():
        raise ConnectorError(f"The URL has a control character, or over {MAX_LENGTH:,} characters.", _FORMS)
    if not (found := re.fullmatch(r"([a-z][\w+]*)://(.*)", text, re.IGNORECASE)):
        if re.search(r"(^|;)\s*Endpoint\s*=\s*sb://", text, re.IGNORECASE):
            return _event_hub(text)
        raise ConnectorError("That is neither a URL nor an event hub's connection string.", _FORMS)
    scheme, rest = found[1].lower(), found[2]
    try:
        if scheme in ("http", "https"):
            return _api(scheme, _split(rest, _ENDPOINT), has_auth=has_auth)
        if scheme == "sb":
            return _event_hub_by_name(rest)
        if scheme.partition("+")[0] in _FILE_DATABASES:
            return _database_file(scheme, rest, root)
        return _database(scheme, _split(rest, _DATABASE))
    except UnicodeDecodeError:
        raise ConnectorError("The URL has a % code that is not UTF-8.", "Write a plain % as %25.") from None


def _split(rest: str, form: re.Pattern[str]) -> _Url:
    """People paste passwords unescaped, so try each @ as the password's end. A wrong guess would expose some of it."""
    readings = []
    for at in (-1, *(found.start() for found in re.finditer("@", rest))):
        user, _, password = rest[: max(at, 0)].partition(":")
        if (found := form.fullmatch(rest, at + 1)) and not set(user) & set("/?"):
            readings.append((user, password, found["host"], found["path"] or "", found["query"] or ""))
    if not readings:
        raise ConnectorError("The URL's host or port cannot be read.", "Write it as scheme://user@host:port/path.")
    if len(readings) > 1:
        remedy = "Leave the password out and pass --ask password, and write any @ but the one before the host as %40."
        raise ConnectorError("The URL can be read in two ways, because of an @ in it.", remedy)
    user, password, *others = readings[0]
    return _Url(unquote(user, errors="strict"), unquote(password, errors="strict"), *others)


def _database(scheme: str, url: _Url) -> Source:
    if any(credentials_in(url.path)):  # as in JDBC. It would be shown as the database's name
        remedy = "Write its options as ?name=value&name=value, and pass --ask password."
        raise ConnectorError("The URL has a secret after the database's name.", remedy)
    address = f"{scheme}://{quote(url.user, safe='')}{'@' * bool(url.user)}{url.host}{url.path}"
    name = unquote(url.path).strip("/").rpartition("/")[2] or _site(url.host) or scheme.partition("+")[0]
    is_postgres = scheme.partition("+")[0] in ("postgres", "postgresql")
    source = Source((POSTGRES, SQL) if is_postgres else (SQL,), name, _database_config(address, url))
    if url.password:
        source.config["password"] = secret_unless_reference(url.password)
    return source


def _database_file(scheme: str, rest: str, root: Path) -> Source:
    """A file in the project is named from its root, so that it is found wherever the project is mounted."""
    name, _, query = rest.partition("?")
    if not re.match("/.", name):
        remedy = f"Write {scheme}:///relative/path.db, or {scheme}:////absolute/path.db."
        raise ConnectorError("The URL names no file.", remedy)
    path = Path(name[1:]).expanduser().resolve()
    url, where = _Url("", "", "", name, query), path.as_posix()
    if path.is_relative_to(root) and not _secrets_in(url):  # Meltano sets no such variable for .env
        where = f"{PROJECT_ROOT}/{path.relative_to(root).as_posix()}"
    return Source((SQL,), path.stem, _database_config(f"{scheme}:///{where}", url))


def _database_config(address: str, url: _Url) -> dict[str, Any]:
    """The taps take a driver's options only in the URL, so one with a secret option goes to `.env` whole."""
    address += f"?{url.query}" * bool(url.query)
    for secret in (secrets := _secrets_in(url)):
        add_secret(secret)
    return {
        "sqlalchemy_url": Secret(address) if secrets else address,
        "batch_config": {"encoding": {"format": "parquet"}},
    }


def _secrets_in(url: _Url) -> list[str]:
    """The secret options, also those inside another, as in `odbc_connect`."""
    inner = [secret for _, value in url.params for secret in credentials_in(value)]
    return inner + [value for name, value in url.params if may_be_secret(name, value)]


def _api(scheme: str, url: _Url, *, has_auth: bool) -> Source:
    """One secret becomes the tap's `auth`, unless it has one. That keeps it out of messages, state and raw pages."""
    if not url.host:
        raise ConnectorError("The URL names no host.", f"Write it as {scheme}://host/path.")
    path, params = url.path, _params(url)
    keys = OPAQUE_KEY.findall(path)
    secrets = [name for name, value in params.items() if isinstance(value, str) and may_be_secret(name, value)]
    auth: dict[str, str] = {}
    if url.user or url.password:  # with no password, or an X, the user name is the key
        user = url.user if len(url.password) > 1 else secret_unless_reference(url.user)
        auth = {"type": "basic", "username": user, "password": secret_unless_reference(url.password)}
    elif not has_auth and (name := next(filter(params.get, secrets), None)):
        auth = {"type": "api_key", "location": "query", "name": name, "key": params.pop(name)}
    elif not has_auth and len(keys) == 1:
        path = path.replace(keys[0], "{api_key}")
        auth = {"type": "api_key", "location": "path", "key": Secret(keys[0])}

    def hidden(text: str) -> str:
        """Beside another way to sign in, what looks like a key in the path is the id of a resource."""
        return Secret(text) if not (auth or has_auth) and any(key in text for key in keys) else text

    folder, _, last = path.rstrip("/").rpartition("/")
    words = [re.sub(r"\.(json|jsonl|ndjson|csv|tsv|xml)$", "", unquote(part)) for part in path.split("/")]
    words = [word for word in words if re.search(r"[^\W\d]", word) and not ("{" in word or OPAQUE_KEY.search(word))]
    name = words[-1] if words else "records"
    stream = {"name": name, "path": hidden(last + "/" * path.endswith("/"))} | ({"params": params} if params else {})
    config = {"base_url": hidden(f"{scheme}://{url.host}{folder}")} | ({"auth": auth} if auth else {})
    return Source((REST,), _site(url.host) or name, config | {"streams": [stream]})


def _params(url: _Url) -> dict[str, Any]:
    """Return the query's parameters, with a list for one that repeats."""
    params: dict[str, list[str]] = {}
    for name, value in url.params:
        is_secret = may_be_secret(name, value) or OPAQUE_KEY.search(value)
        params.setdefault(name, []).append(secret_unless_reference(value) if is_secret else value)
    return {name: values if len(values) > 1 else values[0] for name, values in params.items()}


def _event_hub(text: str) -> Source:
    for secret in credentials_in(text):
        add_secret(secret)
    found = re.search(r"EntityPath\s*=([^;]+)", text, re.IGNORECASE) or re.search(r"sb://([a-z][\w-]*)", text)
    return Source((EVENTHUB,), found[1] if found else "events", {"connection_string": Secret(text)})


def _event_hub_by_name(rest: str) -> Source:
    """For a sign-in with Entra ID, or with a connection string that is in Key Vault."""
    if not (found := re.fullmatch(r"([\w.:-]+)/([\w.-]+)/?", rest)):
        raise ConnectorError("The URL names no event hub.", "Write sb://NAMESPACE_HOST/HUB, or its connection string.")
    return Source((EVENTHUB,), found[2], {"namespace": found[1], "eventhub_name": found[2]})


def _site(host: str) -> str:
    """Return `shop` for api.shop.com and for shop.example.com, and nothing for an address or for localhost."""
    labels = re.findall(r"([\w-]+)\.", host.lower()) if re.search(r"\.[a-z]", host, re.IGNORECASE) else []
    return next((label for label in labels if label not in ("api", "www")), "")
