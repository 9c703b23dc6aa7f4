"""Converts a REST source to the config of tap-rest-paginated."""

import re
from typing import Any

from lakehouse_cli.fabric.copies import Copy, Settings
from lakehouse_cli.fabric.exports import Json, part
from lakehouse_cli.fabric.expressions import UnsupportedError

TAP = "tap-rest-paginated"
SETTINGS = ("base_url", "auth.type", "auth.username", "auth.client_id")
SECRETS = ("auth.token", "auth.password", "auth.key", "auth.client_secret", "headers")


def extractor(copy: Copy) -> tuple[str, Json]:
    """Return the stream's name, and the plugin's keys."""
    source, secrets = copy.source, copy.secrets

    def holder(name: str) -> Settings:
        """Older pipelines have the request's settings on the dataset."""
        return source.activity if source.activity.given.get(name) else source.dataset

    config: Json = {"base_url": secrets.url(source.service.text("url"))}
    path = secrets.url(source.dataset.text("relativeUrl"))
    if whole := re.match(r"https?://[^/?]+", path):
        config["base_url"], path = whole[0], path[whole.end() :]
    if not config["base_url"]:
        secrets.need("base_url", "the connection's base URL, which is not in the export")
        copy.warnings.append("Its connection's sign-in is not in the export. If the API needs one, set auth.")
    config["auth"] = _auth(copy)
    given = holder("additionalHeaders")
    headers = {name: given.scope.text(value, "headers") for name, value in _headers(given.raw("additionalHeaders"))}
    headers |= dict.fromkeys(part(source.service.raw("authHeaders")), "secret")
    config["headers"] = {name: secrets.header(name, value) for name, value in headers.items()}
    config["timeout_seconds"] = _seconds(source.activity.text("httpRequestTimeout"), unit=1)
    interval = _seconds(source.activity.text("requestInterval"), unit=0.001)
    if interval and interval > 0.01:  # 10 ms is Fabric's default
        config["requests_per_second"] = round(1 / interval, 3)

    method = holder("requestMethod").text("requestMethod").upper() or "GET"
    if method not in ("GET", "POST"):
        raise UnsupportedError("its request is neither GET nor POST")
    body = holder("requestBody").text("requestBody")
    rules = part(holder("paginationRules").value("paginationRules"))
    stream = {
        "name": copy.name,
        "method": method if body or method != "GET" else None,
        "body": secrets.body(body) if body else None,
        "pagination_rules": {name: secrets.rule(name, value) for name, value in rules.items()},
        "collection_reference": copy.translator.get("collectionReference"),
        "column_mappings": [_column(mapping) for mapping in copy.mappings],
    }
    config["streams"] = [{"name": copy.name, "path": path} | _given(stream)]
    return copy.name, {"config": _given(config)}


def _auth(copy: Copy) -> Json | None:
    service, secrets = copy.source.service, copy.secrets
    kind = service.text("authenticationType")
    if kind == "Basic":
        secrets.need("auth.password", "the API's password")
        if len(user := service.text("userName")) >= 20 or not user:  # some APIs take their key as the user
            secrets.need("auth.username", "the API's user name")
            return {"type": "basic"}
        return {"type": "basic", "username": user}
    if kind == "AadServicePrincipal":
        secrets.need("auth.client_secret", "the service principal's key")
        names = {"tenant_id": "tenant", "client_id": "servicePrincipalId", "resource": "aadResourceId"}
        return {"type": "entra_service_principal"} | {ours: service.text(theirs) for ours, theirs in names.items()}
    if kind == "OAuth2ClientCredential":
        secrets.need("auth.client_secret", "the OAuth2 client's secret")
        auth = {"type": "oauth2_client_credentials", "token_url": secrets.url(service.text("tokenEndpoint"))}
        resource = {"token_params": _given({"resource": service.text("resource")})}
        return _given(auth | {"client_id": service.text("clientId"), "scope": service.text("scope")} | resource)
    if kind not in ("", "Anonymous"):
        copy.warnings.append(f"The tap has no {kind} sign-in. Set auth to another.")
    return None


def _headers(given: Any) -> list[tuple[str, Any]]:
    if isinstance(given, str):  # one to a line, in older pipelines
        pairs = (line.partition(":") for line in given.splitlines() if line.strip())
        return [(name.strip(), value.strip()) for name, colon, value in pairs if colon]
    if part(given).get("type") == "Expression":
        raise UnsupportedError("its headers are an expression that only a pipeline run can work out")
    # A key from the vault or from an earlier activity is a secret like any other, and gets a placeholder.
    is_fetched = re.compile(r"activity\(|variables\(|SecureString|AzureKeyVaultSecret")
    return [(name, "secret" if is_fetched.search(str(value)) else value) for name, value in part(given).items()]


def _column(mapping: Json) -> Json:
    source, sink = part(mapping, "source"), part(mapping, "sink")
    if not (source.keys() & {"path", "name"} and sink.get("name")):
        raise UnsupportedError("its mapping has a column with no name")
    return {
        "source": {name: source[name] for name in ("path", "name", "type") if name in source},
        "sink": {name: sink[name] for name in ("name", "type", "physicalType", "precision", "scale") if name in sink},
    }


def _seconds(text: str, unit: float) -> float | None:
    """`00:01:40`, `00.00:00:00.500`, or a number of `unit`s."""
    if span := re.fullmatch(r"(?:(\d+)\.)?(\d+):(\d+):(\d+(?:\.\d+)?)", text):
        days, hours, minutes, seconds = map(float, span.groups("0"))
        seconds += 86400 * days + 3600 * hours + 60 * minutes
        return int(seconds) if seconds == int(seconds) else seconds
    return int(text) * unit if text.isdecimal() else None


def _given(settings: Json) -> Json:
    return {name: value for name, value in settings.items() if value}
