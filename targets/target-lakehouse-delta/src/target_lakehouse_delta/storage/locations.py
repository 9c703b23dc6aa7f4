"""Finds the lakehouse that `uri` means, and the folder in it that holds each table."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from lakehouse_kit import ConnectorError, ErrorKind, ObjectStore, classified_as, describe
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.storage.store import Store, fault_kind

DEFAULT_SCHEMA = "dbo"
MAX_TABLE_NAME_BYTES = 240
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
    """Turn any address that Fabric's portal shows into the one address of the lakehouse."""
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


def table_name(name: str) -> str:
    """Put `_` for each character that is no letter or digit, so that the name is one folder."""
    safe = "".join(character if character.isalnum() else "_" for character in name)
    if len(safe.encode()) > MAX_TABLE_NAME_BYTES or safe.lower() == "_delta_log":
        raise ConnectorError(
            f"{safe[:60]!r} is too long or reserved for a table.",
            "Set another under streams, as table.",
            kind=ErrorKind.CONFIGURATION,
        )
    return safe


@contextmanager
def reaching_the_lakehouse() -> Iterator[None]:
    try:
        yield
    except ConnectorError:
        raise
    except Exception as error:
        cause = f"Cannot reach the lakehouse ({describe(error)})."
        raise ConnectorError(cause, "Check uri and storage_options.", kind=fault_kind(error)) from error


class Locations:
    """Opens the lakehouse at `uri`, and chooses each table's folder."""

    @classified_as(ErrorKind.CONFIGURATION)
    def __init__(self, settings: TargetSettings) -> None:
        self.address = address = parse_address(settings.uri)
        self._schema = settings.default_target_schema
        whole = f"{address.root}/{address.inside}"
        #: The address leads into the lakehouse, and earlier loads have put their tables there. They stay.
        self.is_nested = False
        if address.inside:
            with reaching_the_lakehouse():  # not with a `Store`, which would create the folder
                self.is_nested = "Tables" in ObjectStore(whole, settings.storage_options).folders("")
        if not (self.is_nested or address.means_root):
            raise ConnectorError(
                f"uri ends in {address.inside}, but must be the lakehouse itself, which holds Tables and Files.",
                f"Set it to {address.root}; default_target_schema chooses a schema.",
            )
        self.store = Store(whole if self.is_nested else address.root, settings.storage_options)

    def table_path(self, name: str) -> str:
        """A new table goes into `dbo` where Fabric needs a schema. One that exists outside it stays there."""
        if self._schema is not None:
            return f"Tables/{table_name(self._schema.strip())}/{name}" if self._schema.strip() else f"Tables/{name}"
        if self.has_schemas and not (name in self._top_folders and self.is_table(f"Tables/{name}")):
            return f"Tables/{DEFAULT_SCHEMA}/{name}"
        return f"Tables/{name}"

    def is_table(self, path: str) -> bool:
        return "_delta_log" in self.store.folders(path)

    @cached_property
    def has_schemas(self) -> bool:
        """Whether this is a schema-enabled Fabric lakehouse."""
        is_listed = self.address.is_onelake and DEFAULT_SCHEMA in self._top_folders
        return is_listed and not self.is_table(f"Tables/{DEFAULT_SCHEMA}")

    @cached_property
    def _top_folders(self) -> set[str]:
        """The blob API may list an empty folder as an empty file."""
        listing = self.store.files.list_with_delimiter("Tables")
        paths = [*listing["common_prefixes"], *(item["path"] for item in listing["objects"] if not item["size"])]
        return {path.rpartition("/")[2] for path in paths}
