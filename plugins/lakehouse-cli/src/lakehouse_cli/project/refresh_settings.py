"""The `refresh` setting of the `lakehouse` utility. It is checked only when used, so a mistake in it fails no load."""

import re
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from lakehouse_kit import ConnectorError, ErrorKind, canonical_host, parse_duration
from lakehouse_kit.cloud.entra import EntraAuth
from lakehouse_kit.cloud.key_vault import resolve_secret
from lakehouse_kit.config.settings import CommonSettings, parse_settings

_GUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MAX_TIMEOUT_SECONDS = 24 * 3600  # Fabric takes no more


class SemanticModel(NamedTuple):
    workspace_id: str
    id: str


class RefreshSettings(msgspec.Struct, frozen=True, kw_only=True):
    workspace_id: Annotated[str, Meta(description="The Fabric workspace in which to refresh after a load")]
    sql_endpoint_id: Annotated[str | None, Meta(description="The lakehouse's SQL analytics endpoint")] = None
    semantic_model_ids: Annotated[
        list[str] | str, Meta(description="The semantic models; WORKSPACE_ID/ID for one in another workspace")
    ] = []
    timeout: Annotated[str | int, Meta(description="How long to wait for the whole refresh")] = "30m"
    auth: EntraAuth | None = None
    fabric_url: Annotated[str, Meta(description="The root of Fabric's API")] = "https://api.fabric.microsoft.com"
    power_bi_url: Annotated[str, Meta(description="The root of Power BI's API")] = "https://api.powerbi.com"

    @classmethod
    def parse(cls, config: dict[str, Any], *, with_secrets: bool = True) -> "RefreshSettings":
        """Without its secrets, `auth` keeps its Key Vault references, and cannot sign in."""
        return parse_settings(_Group, {"refresh": config}, resolve_secret if with_secrets else str).refresh

    def __post_init__(self) -> None:
        force_setattr(self, "workspace_id", _guid(self.workspace_id, "workspace_id"))
        force_setattr(self, "sql_endpoint_id", self.sql_endpoint_id and _guid(self.sql_endpoint_id, "sql_endpoint_id"))
        if not (self.semantic_models or self.sql_endpoint_id):
            raise _wrong("", "names nothing to refresh", "Set its sql_endpoint_id, its semantic_model_ids, or both.")
        if not 0 < self.timeout_seconds <= _MAX_TIMEOUT_SECONDS:
            raise _wrong(".timeout", "is out of range", "Give a time of up to 24h.")
        for name in ("fabric_url", "power_bi_url"):
            force_setattr(self, name, url := getattr(self, name).strip().rstrip("/"))
            parts = urlsplit(url)
            is_local = parts.scheme == "http" and canonical_host(parts.hostname or "") == "localhost"
            if not (is_local or (parts.scheme == "https" and parts.hostname)):
                raise _wrong(f".{name}", "would not protect the token", "Give a URL that starts with https://.")

    @property
    def timeout_seconds(self) -> float:
        return parse_duration(str(self.timeout)).total_seconds()

    @property
    def semantic_models(self) -> list[SemanticModel]:
        given = self.semantic_model_ids
        listed = given.replace(",", " ").split() if isinstance(given, str) else given
        pairs = (written.rpartition("/")[::2] for written in listed)
        ids = ((_guid(one, "semantic_model_ids") for one in (own or self.workspace_id, model)) for own, model in pairs)
        return list(dict.fromkeys(map(SemanticModel._make, ids)))


class _Group(CommonSettings, frozen=True, kw_only=True):
    """Has errors name each setting in full."""

    refresh: RefreshSettings


def _guid(text: str, setting: str) -> str:
    if not _GUID.fullmatch(guid := text.strip().lower()):
        raise _wrong(f".{setting}", f"has {text!r}, which is no GUID", "Copy the id from the item's address in Fabric.")
    return guid


def _wrong(setting: str, problem: str, remedy: str) -> ConnectorError:
    return ConnectorError(f"Setting 'refresh{setting}' {problem}.", remedy, kind=ErrorKind.CONFIGURATION)
