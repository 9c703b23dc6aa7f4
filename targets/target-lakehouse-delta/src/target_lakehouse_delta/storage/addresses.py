"""Turns the addresses that Fabric's portal shows into the one address of a lakehouse."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from lakehouse_kit import ConnectorError

_GUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_PORTAL_PAGE = re.compile(
    rf"https://[\w.]+\.(?:fabric\.microsoft|powerbi)\.com/groups/({_GUID})/lakehouses/({_GUID})", re.IGNORECASE
)
_ONELAKE_HOST = re.compile(r"([\w.-]+)\.(?:dfs|blob)\.fabric\.microsoft\.com", re.IGNORECASE)
_HOST = "onelake.dfs.fabric.microsoft.com"
_FORM = f"abfss://<workspace>@{_HOST}/<name>.Lakehouse"


class Address(NamedTuple):
    root: str
    #: The folders of the lakehouse that the address went on to, such as `Tables/dbo`.
    inside: str = ""
    is_onelake: bool = False

    @property
    def means_root(self) -> bool:
        """Whether it can only mean the lakehouse itself. Any other folder may be a table, a schema or a choice."""
        return not self.inside or (self.is_onelake and self.inside.lower() in ("tables", "files", "tables/dbo"))


def parse_address(uri: str) -> Address:
    uri = uri.strip()
    if page := _PORTAL_PAGE.match(uri):
        return Address(f"abfss://{page[1]}@{_HOST}/{page[2]}", is_onelake=True)
    parts = urlsplit(uri) if "://" in uri else None
    host = _ONELAKE_HOST.fullmatch(parts.hostname or "") if parts else None
    if not (parts and host) or parts.query or parts.password:
        if re.search(r"\.(fabric\.microsoft|powerbi)\.com\b", uri):
            raise ConnectorError("uri is not the address of a lakehouse's files.", f"Set it to its ABFS path, {_FORM}.")
        root, _, last = uri.rstrip("/").rpartition("/")
        return Address(root, last) if last in ("Tables", "Files") and root.strip("/") else Address(uri)
    folders = list(filter(None, (parts.username, *parts.path.split("/"))))
    if " " in unquote(uri):
        raise ConnectorError("OneLake takes no spaces in an address.", "Use the workspace's and lakehouse's GUIDs.")
    if len(folders) < 2 or not re.fullmatch(rf"{_GUID}|.+\.lakehouse", folders[1], re.IGNORECASE):
        raise ConnectorError("uri names no lakehouse.", f"Set it to {_FORM}, or use the GUIDs of both.")
    workspace, lakehouse, *inside = folders
    return Address(f"abfss://{workspace}@{host[1]}.dfs.fabric.microsoft.com/{lakehouse}", "/".join(inside), True)
