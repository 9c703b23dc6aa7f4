"""Each Copy activity becomes an extractor and a loader, and each pipeline a job."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from msgspec import Struct
from msgspec.structs import replace

from lakehouse_cli.fabric import postgres, rest
from lakehouse_cli.fabric.copies import Copy, defaults
from lakehouse_cli.fabric.exports import Export, Json, part
from lakehouse_cli.fabric.expressions import Scope, UnsupportedError
from lakehouse_cli.fabric.secrets import Secrets, for_meltano
from lakehouse_cli.fabric.sinks import SINKS, loader_config
from lakehouse_kit import ConnectorError

MAX_COPIES = 1000
_KINDS = {"headers": {"kind": "object"}}
_BRANCHES = ("activities", "ifTrueActivities", "ifFalseActivities", "defaultActivities")


class _Step(Struct, frozen=True):
    """An activity, with what it takes from the pipeline and the activities around it."""

    pipeline: Json
    label: str
    activity: Json = {}
    roots: Json = {}  # the item of a ForEach
    held_back: str | None = None  # why it must not run with the others

    def scope(self, secrets: Secrets, warnings: list[str]) -> Scope:
        return Scope({"pipeline": {"parameters": defaults(self.pipeline, secrets, warnings)}, **self.roots})


class Import(Struct):
    """Collects the config for a project that has this `loader`, these taps, and the names that are `taken`."""

    loader: str
    executables: dict[str, str]  # by tap
    taken: set[str]
    extractors: list[Json] = []
    loaders: list[Json] = []
    jobs: list[Json] = []
    variables: dict[str, str] = {}
    warnings: list[str] = []

    def add_pipeline(self, name: str, export: Export) -> None:
        pipeline, tasks = export.pipelines[name], []
        for step in _steps(pipeline["activities"], _Step(pipeline, name), self.warnings):
            if len(self.extractors) >= MAX_COPIES:
                raise ConnectorError(f"There are more than {MAX_COPIES:,} copies.", "Import fewer at a time.")
            try:
                task = self._add_copy(step, export)
            except UnsupportedError as reason:
                self.warnings.append(f"{step.label}: Not imported, because {reason}.")
                continue
            if step.held_back:
                self.warnings.append(f"{step.label}: Left out of the job, because {step.held_back}. It is `{task}`.")
            else:
                tasks.append(task)
        if tasks:
            self.jobs.append({"name": self._free_name(name, ""), "tasks": tasks})

    def _add_copy(self, step: _Step, export: Export) -> str:
        """Add an extractor and a loader, and return the task that runs them."""
        source_type = str(part(step.activity, "typeProperties", "source").get("type"))
        if source_type != "RestSource" and "PostgreSql" not in source_type:
            raise UnsupportedError(f"its source ({source_type}) is neither REST nor PostgreSQL")
        if (sink_type := part(step.activity, "typeProperties", "sink").get("type")) not in SINKS:
            raise UnsupportedError(f"its destination ({sink_type}) is neither a table nor a CSV, JSON or Parquet file")
        source = rest if source_type == "RestSource" else postgres
        name = self._free_name(str(step.activity.get("name")), "tap-", "target-")
        tap, target = f"tap-{name}", f"target-{name}"
        secrets, warnings = Secrets(tap), list[str]()
        copy = Copy(step.activity, name.replace("-", "_"), export, step.scope(secrets, warnings), secrets, warnings)
        stream, keys = source.extractor(copy)
        config = loader_config(copy, stream)
        sensitive = [{"name": one, "sensitive": True} | _KINDS.get(one, {}) for one in source.SECRETS]
        # It inherits nothing. Meltano would hand it the parent's variables, and so send one source's key to another.
        plugin = {
            "name": tap,
            "namespace": tap.replace("-", "_"),
            "executable": self.executables[source.TAP],
            "capabilities": ["about", "catalog", "discover", "state", "stream-maps", "structured-logging"],
            "use_cached_catalog": False,
            "settings": [{"name": setting} for setting in source.SETTINGS] + sensitive,
        }
        if unread := copy.unread_settings():
            warnings.append(f"Not carried over: {', '.join(unread)}.")
        self.extractors.append(plugin | for_meltano(keys))
        self.loaders.append({"name": target, "inherit_from": self.loader, "config": for_meltano(config)})
        self.variables |= secrets.variables
        self.warnings += [f"{step.label}: {warning}" for warning in warnings]
        return f"{tap} {target}"

    def _free_name(self, wanted: str, *prefixes: str) -> str:
        """Meltano makes variables of names, so they are ASCII, and one is not another with `_` for `-`."""
        letters = unicodedata.normalize("NFKD", wanted).encode("ascii", "ignore").decode()
        base = name = re.sub(r"[^a-z0-9]+", "-", letters.lower())[:60].strip("-") or "copy"
        number = 1
        while any(prefix + name in self.taken for prefix in prefixes):
            number += 1
            name = f"{base}-{number}"
        self.taken.update(prefix + name for prefix in prefixes)
        return name


def _steps(activities: object, outer: _Step, warnings: list[str]) -> Iterator[_Step]:
    """Yield the Copy activities, each after those that it waits for."""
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
        step = replace(outer, activity=activity, label=f"{outer.label} / {name}", held_back=held_back)
        kind, settings = activity.get("type"), part(activity, "typeProperties")
        if kind == "Copy":
            yield step
        elif kind == "ForEach":
            for item in _items(step, warnings):
                yield from _steps(settings.get("activities"), replace(step, roots={"item": item}), warnings)
        else:
            warnings.append(f"{step.label}: Not imported, because it is a {kind} activity.")
            inner = replace(step, held_back=f"it is inside a {kind} activity")
            for holder in (settings, *map(part, settings.get("cases") or ())):
                for branch in _BRANCHES:
                    yield from _steps(holder.get(branch), inner, warnings)


def _items(step: _Step, warnings: list[str]) -> list[object]:
    """Return the list that a ForEach loops over."""
    own, expression = list[str](), part(step.activity, "typeProperties").get("items")
    with suppress(UnsupportedError):
        if isinstance(items := step.scope(Secrets(""), own).value(expression, "list"), list):
            warnings += [f"{step.label}: {warning}" for warning in own]
            return items
    reason = "only a pipeline run can work out its list"
    warnings.append(f"{step.label}: Not imported, with all inside it, because {reason}.")
    return []
