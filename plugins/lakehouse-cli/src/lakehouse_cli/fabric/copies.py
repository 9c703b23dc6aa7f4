"""Reads one Copy activity, and looks up its datasets and connections."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from lakehouse_cli.fabric.exports import Export, Json, is_secure, part
from lakehouse_cli.fabric.expressions import Scope, UnsupportedError
from lakehouse_cli.fabric.secrets import Secrets
from lakehouse_kit.secrets import may_be_secret

# These tune Fabric's own engine, or only repeat what a dataset says.
_IGNORED = {"enableStaging", "parallelCopies", "dataIntegrationUnits", "queryTimeout", "translator", "storeSettings"}
_IGNORED |= {"formatSettings", "escapeChar", "compressionCodec", "maxConcurrentConnections", "stagingSettings"}
_FILE_NAME_PLACEHOLDERS = {"pipeline().runid": "{run_id}", "formatdatetime(utcnow(),'yyyy-mm-dd')": "{date}"}


class Settings(Struct):
    """Properties that remember which of them were read, so that the others can be listed."""

    given: Json
    scope: Scope
    _read: set[str] = set()

    def raw(self, name: str) -> Any:
        self._read.add(name)
        return self.given.get(name)

    def value(self, name: str) -> Any:
        return self.scope.value(self.raw(name), name)

    def text(self, name: str) -> str:
        return self.scope.text(self.raw(name), name).strip()

    def unread(self) -> list[str]:
        given = (name for name, value in self.given.items() if value not in (None, "", False, [], {}))
        return [name for name in given if name not in self._read | _IGNORED]


class CopySide(Struct):
    """The source or the destination."""

    kind: str
    activity: Settings
    dataset: Settings
    service: Settings  # empty in Fabric, which keeps connections out of its exports


class Copy:
    """One Copy activity. Converting it adds to `secrets` and `warnings`."""

    def __init__(self, activity: Json, name: str, export: Export, scope: Scope, secrets: Secrets, warnings: list[str]):
        self.name, self.secrets, self.warnings = name, secrets, warnings
        self._activity, self._export = activity, export
        self.settings = Settings(part(activity, "typeProperties"), scope)
        self.source = self._side("source", "inputs", scope)
        self.sink = self._side("sink", "outputs", Scope(scope.roots, _FILE_NAME_PLACEHOLDERS))

    @property
    def translator(self) -> Json:
        return part(self.settings.value("translator"))

    @property
    def mappings(self) -> list[Json]:
        translator = self.translator
        if translator.get("columnMappings") or translator.get("schemaMapping"):
            raise UnsupportedError("its column mapping is in an old form; save it again in the editor")
        return [mapping for mapping in translator.get("mappings") or () if isinstance(mapping, dict)]

    def unread_settings(self) -> list[str]:
        groups = (self.settings, self.source.activity, self.source.dataset, self.sink.activity, self.sink.dataset)
        names = [name for group in groups for name in group.unread()]
        return [*names, "policy.retry"] if part(self._activity, "policy").get("retry") else names

    def _side(self, side: str, references: str, scope: Scope) -> CopySide:
        own = Settings(part(self.settings.raw(side)), scope)
        dataset = part(own.raw("datasetSettings"))
        if not dataset:  # Data Factory keeps them apart
            reference = part(next(iter(self._activity.get(references) or ()), None))
            if (dataset_name := str(reference.get("referenceName"))) not in self._export.datasets:
                raise UnsupportedError(f"its dataset {dataset_name!r} is not in the export; give that file too")
            dataset = self._export.datasets[dataset_name]
            scope = self._with_arguments(scope, "dataset", dataset, reference)
        link = part(dataset, "linkedServiceName")
        service = part(dataset, "linkedService", "properties") or part(dataset, "connectionSettings", "properties")
        service = service or self._export.services.get(str(link.get("referenceName")), {})
        linked = Settings(part(service, "typeProperties"), self._with_arguments(scope, "linkedService", service, link))
        return CopySide(str(own.raw("type")), own, Settings(part(dataset, "typeProperties"), scope), linked)

    def _with_arguments(self, scope: Scope, root: str, definition: Json, reference: Json) -> Scope:
        """Add the parameters of a dataset or a linked service. Each is evaluated, and can fail, only when used."""
        given = part(reference, "parameters")
        arguments = {name: partial(scope.value, value, f"parameter {name}") for name, value in given.items()}
        return replace(scope, roots=scope.roots | {root: defaults(definition, self.secrets, self.warnings) | arguments})


def defaults(definition: Json, secrets: Secrets, warnings: list[str]) -> dict[str, Callable[[], Any]]:
    """Return a function for each parameter, which gives its default value, or a placeholder if it is secret."""

    def read(name: str) -> Any:
        parameter = part(definition, "parameters", name)
        value = parameter.get("defaultValue")
        if is_secure(parameter) or (not isinstance(value, list | dict) and may_be_secret(name)):
            return secrets.placeholder(name, f"the parameter {name}")
        if value is not None:
            warnings.append(f"The parameter {name} is fixed at its default value.")
        return value

    return {name: partial(read, name) for name in part(definition, "parameters")}
