"""What one copy is converted to, or why it cannot be."""

import json
import re

from msgspec import Struct

from lakehouse_cli.fabric.exports import CONTROL_PICTURES
from lakehouse_cli.fabric.json_values import Json


class UnsupportedError(Exception):
    """A copy cannot be imported. The message has the cause and the remedy, and quotes no value."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")


class Tap(Struct, frozen=True):
    """A tap, with the settings that Meltano must know to read them from variables."""

    name: str
    settings: tuple[str, ...]
    secrets: tuple[str, ...]


class Source(Struct, frozen=True):
    """One stream. Sources with the same `shared` config can be one extractor."""

    tap: Tap
    stream: str  # its name, or a pattern, as the loader sees it
    shared: Json
    config: Json = {}  # what the stream adds to `shared`
    select: list[str] = []
    is_incremental: bool = False


class Destination(Struct, frozen=True):
    settings: Json  # the loader's, for the stream
    schema: str = ""
    name: str = ""  # of the table or the file, as the export has it
    lakehouse: str = ""  # its id, if the export has one

    @property
    def method(self) -> str | None:
        return self.settings.get("load_method")

    @property
    def keys(self) -> list[str]:
        return list(self.settings.get("key_properties", ()))

    @property
    def path(self) -> tuple[str, str]:
        """Equal for two destinations that are one table or file here."""
        return self.schema.lower(), str(self.settings.get("table") or self.settings.get("file") or self.name).lower()


class Load(Struct, frozen=True):
    source: Source
    destination: Destination

    def __post_init__(self) -> None:
        text = json.dumps([self.source.shared, self.source.config, self.destination.settings], ensure_ascii=False)
        if re.search(r"\\u000[12]", text):  # a placeholder that nothing has replaced
            raise UnsupportedError("it has a value that a Lookup finds in a run", "Put a fixed value there.")
        if set(CONTROL_PICTURES) & set(text):
            raise UnsupportedError("one of its settings has a control character", "Remove that, and import it again.")
