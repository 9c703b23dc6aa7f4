"""Each Copy activity becomes an extractor and a loader, and each pipeline a job."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from lakehouse_cli.fabric import postgres, rest
from lakehouse_cli.fabric.copies import Copy, defaults, read_copy
from lakehouse_cli.fabric.exports import Export, Json, part
from lakehouse_cli.fabric.expressions import Scope, UnsupportedError
from lakehouse_cli.fabric.secrets import Secrets, for_meltano
from lakehouse_cli.fabric.sinks import SINKS, loader_config
from lakehouse_kit import ConnectorError

MAX_COPIES = 1000
_KINDS = {"headers": {"kind": "object"}}
_BRANCHES = ("activities", "ifTrueActivities", "ifFalseActivities", "defaultActivities")
# These tune Fabric's own engine, or only repeat what a dataset says.
_IGNORED = {"enableStaging", "parallelCopies", "dataIntegrationUnits", "queryTimeout", "translator", "storeSettings"}
_IGNORED |= {"formatSettings", "escapeChar", "compressionCodec", "maxConcurrentConnections", "stagingSettings"}


@dataclass(frozen=True)
class TargetProject:
    """The project that the config is for."""

    loader: str
    executables: dict[str, str]  # by tap
    taken: set[str]


@dataclass
class Import:
    extractors: list[Json] = field(default_factory=list)
    loaders: list[Json] = field(default_factory=list)
    jobs: list[Json] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def config(self) -> Json:
        return {"plugins": {"extractors": self.extractors, "loaders": self.loaders}, "jobs": self.jobs}


@dataclass(frozen=True)
class _Step:
    activity: Json
    label: str
    roots: Json  # the item of a ForEach
    held_back: str | None  # why it must not run with the others


def convert(export: Export, project: TargetProject) -> Import:
    result = Import()
    for name, pipeline in export.pipelines.items():
        tasks = []
        for step in _steps(pipeline["activities"], _Step({}, name, {}, None), pipeline, result.warnings):
            if len(result.extractors) >= MAX_COPIES:
                raise ConnectorError(f"There are more than {MAX_COPIES:,} copies.", "Import fewer at a time.")
            try:
                task = _add_copy(step, pipeline, export, project, result)
            except UnsupportedError as reason:
                result.warnings.append(f"{step.label}: Not imported, because {reason}.")
                continue
            if step.held_back:
                result.warnings.append(f"{step.label}: Left out of the job, because {step.held_back}. It is `{task}`.")
            else:
                tasks.append(task)
        if tasks:
            result.jobs.append({"name": _free_name(name, project.taken, ("",)), "tasks": tasks})
    result.warnings = list(dict.fromkeys(result.warnings))
    return result


def _steps(activities: object, outer: _Step, pipeline: Json, warnings: list[str]) -> Iterator[_Step]:
    """The Copy activities, each after those that it waits for."""
    listed = [item for item in activities if isinstance(item, dict)] if isinstance(activities, list) else []
    by_name = {str(activity.get("name")): activity for activity in listed}
    waits = {name: [part(entry) for entry in activity.get("dependsOn") or ()] for name, activity in by_name.items()}
    graph = {name: [str(entry.get("activity")) for entry in entries] for name, entries in waits.items()}
    try:
        order = [name for name in TopologicalSorter(graph).static_order() if name in by_name]
    except CycleError:
        raise ConnectorError(f"The activities of {outer.label!r} wait for each other.", "Correct them.") from None
    after_failure: set[str] = set()
    for name in order:
        activity, held_back = by_name[name], outer.held_back
        conditions = [set(entry.get("dependencyConditions") or ["Succeeded"]) for entry in waits[name]]
        if after_failure & set(graph[name]) or any(not one & {"Succeeded", "Completed"} for one in conditions):
            after_failure.add(name)
            held_back = "it runs only when another activity has failed or was skipped"
        if activity.get("state") == "Inactive":
            held_back = "it is deactivated"
        step, kind = _Step(activity, f"{outer.label} / {name}", outer.roots, held_back), activity.get("type")
        settings = part(activity, "typeProperties")
        if kind == "Copy":
            yield step
        elif kind == "ForEach":
            for item in _items(step, pipeline, warnings):
                inner = _Step({}, step.label, {"item": item}, held_back)
                yield from _steps(settings.get("activities"), inner, pipeline, warnings)
        else:
            warnings.append(f"{step.label}: Not imported, because it is a {kind} activity.")
            inner = _Step({}, step.label, step.roots, f"it is inside a {kind} activity")
            for holder in (settings, *map(part, settings.get("cases") or ())):
                for branch in _BRANCHES:
                    yield from _steps(holder.get(branch), inner, pipeline, warnings)


def _items(step: _Step, pipeline: Json, warnings: list[str]) -> list[object]:
    own, expression = list[str](), part(step.activity, "typeProperties").get("items")
    try:
        items = _scope(step, pipeline, Secrets(""), own).value(expression, "list")
    except UnsupportedError:
        items = None
    if not isinstance(items, list):
        own = ["Not imported, with all inside it, because only a pipeline run can work out its list."]
    warnings += [f"{step.label}: {warning}" for warning in own]
    return items if isinstance(items, list) else []


def _scope(step: _Step, pipeline: Json, secrets: Secrets, warnings: list[str]) -> Scope:
    return Scope({"pipeline": {"parameters": defaults(part(pipeline, "parameters"), secrets, warnings)}, **step.roots})


def _add_copy(step: _Step, pipeline: Json, export: Export, project: TargetProject, result: Import) -> str:
    """Return its task."""
    source_type = str(part(step.activity, "typeProperties", "source").get("type"))
    if source_type != "RestSource" and "PostgreSql" not in source_type:
        raise UnsupportedError(f"its source ({source_type}) is neither REST nor PostgreSQL")
    if (sink_type := part(step.activity, "typeProperties", "sink").get("type")) not in SINKS:
        raise UnsupportedError(f"its destination ({sink_type}) is neither a table nor a CSV, JSON or Parquet file")
    source = rest if source_type == "RestSource" else postgres
    name = _free_name(str(step.activity.get("name")), project.taken, ("tap-", "target-"))
    tap, target = f"tap-{name}", f"target-{name}"
    secrets, warnings = Secrets(tap), list[str]()
    scope = _scope(step, pipeline, secrets, warnings)
    copy = read_copy(step.activity, name.replace("-", "_"), export, scope, secrets, warnings)
    stream, keys = source.extractor(copy)
    config = loader_config(copy, stream)
    sensitive = [{"name": one, "sensitive": True} | _KINDS.get(one, {}) for one in source.SECRETS]
    # It inherits nothing. Meltano would hand it the parent's variables, and so send one source's key to another.
    plugin = {
        "name": tap,
        "namespace": tap.replace("-", "_"),
        "executable": project.executables[source.TAP],
        "capabilities": ["about", "catalog", "discover", "state", "stream-maps", "structured-logging"],
        "use_cached_catalog": False,
        "settings": [{"name": setting} for setting in source.SETTINGS] + sensitive,
    }
    result.extractors.append(plugin | for_meltano(keys))
    result.loaders.append({"name": target, "inherit_from": project.loader, "config": for_meltano(config)})
    result.variables |= secrets.variables
    result.warnings += [f"{step.label}: {warning}" for warning in (*warnings, *_left_over(copy, step.activity))]
    return f"{tap} {target}"


def _left_over(copy: Copy, activity: Json) -> Iterator[str]:
    groups = (copy.settings, copy.source.activity, copy.source.dataset, copy.sink.activity, copy.sink.dataset)
    names = [name for group in groups for name in group.unread(_IGNORED)]
    if part(activity, "policy").get("retry"):
        names.append("policy.retry")
    if names:
        yield f"Not carried over: {', '.join(names)}."


def _free_name(wanted: str, taken: set[str], prefixes: tuple[str, ...]) -> str:
    """Meltano makes variables of names, so they are ASCII, and one is not another with `_` for `-`."""
    letters = unicodedata.normalize("NFKD", wanted).encode("ascii", "ignore").decode()
    base = name = re.sub(r"[^a-z0-9]+", "-", letters.lower())[:60].strip("-") or "copy"
    number = 1
    while any(prefix + name in taken for prefix in prefixes):
        number += 1
        name = f"{base}-{number}"
    taken.update(prefix + name for prefix in prefixes)
    return name
