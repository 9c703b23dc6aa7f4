"""Where a lakehouse is, and which folder in it holds each table."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from lakehouse_kit import ConnectorError, describe
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.storage.addresses import parse_address
from target_lakehouse_delta.storage.store import Store

DEFAULT_SCHEMA = "dbo"
MAX_TABLE_NAME_BYTES = 240


def table_name(name: str) -> str:
    """Put `_` for each character that is no letter or digit, so that the name is one folder."""
    safe = "".join(character if character.isalnum() else "_" for character in name)
    if len(safe.encode()) > MAX_TABLE_NAME_BYTES or safe.lower() == "_delta_log":
        raise ConnectorError(
            f"{safe[:60]!r} is too long or reserved for a table.", "Set another under streams, as table."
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
        raise ConnectorError(cause, "Check uri and storage_options.") from error


class Locations:
    """Opens the lakehouse at `uri`, and chooses each table's folder."""

    def __init__(self, settings: TargetSettings) -> None:
        self.address = address = parse_address(settings.uri)
        self._schema = settings.default_target_schema
        whole = f"{address.root}/{address.inside}"
        #: The address leads into the lakehouse, and earlier loads have put their tables there. They stay.
        self.is_nested = bool(address.inside) and _has_tables(whole, settings)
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


def _has_tables(uri: str, settings: TargetSettings) -> bool:
    if "://" not in uri:  # a store would create the folder
        return Path(uri, "Tables").expanduser().is_dir()
    with reaching_the_lakehouse():
        return "Tables" in Store(uri, settings.storage_options).folders("")
