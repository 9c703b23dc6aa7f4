"""Finds the pipelines, datasets and linked services in what Fabric or Data Factory exports."""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from msgspec import Struct

from lakehouse_cli.project.settings import map_strings
from lakehouse_kit import ConnectorError

MAX_BYTES = 20 << 20

Json = dict[str, Any]

_TEMPLATE_NAME = re.compile(r"\[concat\(.*'/([^']*)'\)\]")
_TEMPLATE_PARAMETER = re.compile(r"\[parameters\('([^']*)'\)\]")


class Export(Struct):
    """Holds the `properties` of each pipeline, dataset and linked service, by name."""

    pipelines: dict[str, Json] = {}
    datasets: dict[str, Json] = {}
    services: dict[str, Json] = {}

    def add(self, document: Any, fallback_name: str) -> None:
        if not isinstance(document, dict):
            return
        if isinstance(document.get("resources"), list):  # an ARM template
            parameters = part(document, "parameters")
            for resource in map_strings(document["resources"], lambda text: _with_default(text, parameters)):
                self.add(resource, fallback_name)
            return
        properties = part(document, "properties") or document
        name = str(document.get("name") or fallback_name)
        name = found[1] if (found := _TEMPLATE_NAME.fullmatch(name)) else name
        if isinstance(properties.get("activities"), list):
            if self.pipelines.setdefault(name, properties) != properties:
                raise ConnectorError(f"Two different pipelines are named {name!r}.", "Import them one at a time.")
        elif "linkedServiceName" in properties:
            self.datasets[name] = properties
        elif "typeProperties" in properties:
            self.services[name] = properties


def part(value: Any, *names: str) -> Json:
    """Return the object at a path, or an empty one."""
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def read_export(paths: Iterable[Path]) -> Export:
    export = Export()
    for name, content in (item for path in paths for item in _files(path)):
        path = Path(name)
        try:
            # In a workspace's Git repository, the folder has the pipeline's name.
            export.add(json.loads(content), path.parent.stem if path.stem == "pipeline-content" else path.stem)
        except RecursionError:
            raise ConnectorError(f"{name} is nested too deeply to be a pipeline.", "Export it again.") from None
        except ValueError as error:
            raise ConnectorError(f"{name} is not JSON ({error}).", "Export the pipeline again.") from None
    if not export.pipelines:
        raise ConnectorError("There is no pipeline in that.", "Give a pipeline's JSON, its ARM template or their zip.")
    return export


def _files(path: Path) -> Iterator[tuple[str, bytes]]:
    left = MAX_BYTES

    def read(file: IO[bytes]) -> bytes:
        nonlocal left
        with file:
            content = file.read(left + 1)
        if (left := left - len(content)) < 0:
            raise ConnectorError(f"{path} holds more than {MAX_BYTES >> 20} MB.", "Export fewer pipelines at a time.")
        return content

    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(".json") and "__MACOSX" not in name]
                yield from ((name, read(archive.open(name))) for name in names)
        else:
            for file in sorted(path.rglob("*.json")) if path.is_dir() else [path]:
                yield str(file.absolute()), read(file.open("rb"))
    except (OSError, zipfile.BadZipFile) as error:
        raise ConnectorError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.", "Check the file.") from None


def _with_default(text: str, parameters: Json) -> Any:
    """Replace a reference to a template's parameter with its default. A secure one is never read."""
    if not (found := _TEMPLATE_PARAMETER.fullmatch(text)):
        return text
    parameter = part(parameters, found[1])
    return None if is_secure(parameter) else parameter.get("defaultValue")


def is_secure(parameter: Json) -> bool:
    return "secure" in str(parameter.get("type")).lower()
