"""Reads one Copy activity, and looks up its datasets and connections."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from lakehouse_cli.fabric.exports import Export, Json, part
from lakehouse_cli.fabric.expressions import Scope, UnsupportedError
from lakehouse_cli.fabric.secrets import Secrets
from lakehouse_kit.secrets import may_be_secret


@dataclass
class Settings:
    """Properties that remember which of them were read, so that the others can be listed."""

    given: Json
    scope: Scope
    _read: set[str] = field(default_factory=set)

    def raw(self, name: str) -> Any:
        self._read.add(name)
        return self.given.get(name)

    def value(self, name: str) -> Any:
        return self.scope.value(self.raw(name), name)

    def text(self, name: str) -> str:
        return self.scope.text(self.raw(name), name).strip()

    def unread(self, ignored: Iterable[str]) -> list[str]:
        skipped = {*self._read, *ignored}
        return [
            name for name, value in self.given.items() if name not in skipped and value not in (None, "", False, [], {})
        ]


@dataclass
class CopySide:
    """The source or the destination."""

    kind: str
    activity: Settings
    dataset: Settings
    service: Settings  # empty in Fabric, which keeps connections out of its exports


@dataclass
class Copy:
    name: str
    settings: Settings
    source: CopySide
    sink: CopySide
    secrets: Secrets
    warnings: list[str]

    @property
    def translator(self) -> Json:
        return part(self.settings.value("translator"))

    @property
    def mappings(self) -> list[Json]:
        translator = self.translator
        if translator.get("columnMappings") or translator.get("schemaMapping"):
            raise UnsupportedError("its column mapping is in an old form; save it again in the editor")
        return [mapping for mapping in translator.get("mappings") or () if isinstance(mapping, dict)]


def defaults(definitions: Json, secrets: Secrets, warnings: list[str]) -> dict[str, Callable[[], Any]]:
    """Parameters at their default values. A secret one gives a placeholder."""

    def reader(name: str) -> Callable[[], Any]:
        def read() -> Any:
            definition = part(definitions, name)
            value = definition.get("defaultValue")
            is_text = not isinstance(value, list | dict)
            if "secure" in str(definition.get("type")).lower() or (is_text and may_be_secret(name)):
                return secrets.placeholder(name, f"the parameter {name}")
            if value is not None:
                warnings.append(f"The parameter {name} is fixed at its default value.")
            return value

        return read

    return {name: reader(name) for name in definitions}


def read_copy(activity: Json, name: str, export: Export, scope: Scope, secrets: Secrets, warnings: list[str]) -> Copy:
    settings = Settings(part(activity, "typeProperties"), scope)

    def arguments(definition: Json, reference: Json, outer: Scope) -> Json:
        return defaults(part(definition, "parameters"), secrets, warnings) | outer.lazily(part(reference, "parameters"))

    def end(side: str, references: str, scope: Scope) -> CopySide:
        own = Settings(part(settings.raw(side)), scope)
        dataset, inner = part(own.raw("datasetSettings")), scope
        if not dataset:  # Data Factory keeps them apart
            reference = part(next(iter(activity.get(references) or ()), None))
            if (dataset_name := str(reference.get("referenceName"))) not in export.datasets:
                raise UnsupportedError(f"its dataset {dataset_name!r} is not in the export; give that file too")
            dataset = export.datasets[dataset_name]
            inner = scope.plus(dataset=arguments(dataset, reference, scope))
        link = part(dataset, "linkedServiceName")
        service = part(dataset, "linkedService", "properties") or part(dataset, "connectionSettings", "properties")
        service = service or export.services.get(str(link.get("referenceName")), {})
        linked = Settings(part(service, "typeProperties"), inner.plus(linkedService=arguments(service, link, inner)))
        return CopySide(str(own.raw("type")), own, Settings(part(dataset, "typeProperties"), inner), linked)

    dated = {"pipeline().runid": "{run_id}", "formatdatetime(utcnow(),'yyyy-mm-dd')": "{date}"}
    source, sink = end("source", "inputs", scope), end("sink", "outputs", Scope(scope.roots, dated))
    return Copy(name, settings, source, sink, secrets, warnings)
