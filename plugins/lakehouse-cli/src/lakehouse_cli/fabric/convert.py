"""Gathers the converted copies into extractors and loaders, and each pipeline's into a job."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from msgspec import Struct

from lakehouse_cli.fabric import copy_activities, eventstreams
from lakehouse_cli.fabric.exports import Export
from lakehouse_cli.fabric.json_values import Json, only_set
from lakehouse_cli.fabric.loads import Load, UnsupportedError
from lakehouse_cli.fabric.pipelines.activities import Pipeline
from lakehouse_cli.fabric.pipelines.copies import Copy
from lakehouse_cli.fabric.secrets import Secrets
from lakehouse_cli.project.variables import for_meltano, slug, variable_name
from lakehouse_kit import ConnectorError

MAX_COPIES, MAX_EXTRACTORS = 5000, 1000
_TYPES_NOTE = "Whole numbers land as long, binary values as text, and a space or ,;{}()= in a column's name as _."
_KINDS = {"headers": {"kind": "object"}, "follow": {"kind": "boolean"}}


class _Task(Struct):
    """An extractor and its loader. The copies of one ForEach or one Copy job share them if they can."""

    name: str
    label: str
    held_back: str | None
    needs: dict[str, str]
    loads: list[Load] = []
    _used: set[object] = set()

    def takes(self, load: Load, held_back: str | None, needs: dict[str, str]) -> bool:
        """A loader has one schema, and a run cannot read a table twice or send two streams to one table."""

        def common(one: Load) -> object:
            return one.source.tap, one.source.shared, one.destination.schema, one.destination.lakehouse

        is_same = (common(load), held_back, needs) == (common(self.loads[0]), self.held_back, self.needs)
        return is_same and not self._used & _names(load)

    def add(self, load: Load) -> None:
        self.loads.append(load)
        self._used |= _names(load)


def _names(load: Load) -> set[object]:
    """The tables of a list have no names yet, but those of each schema have their own patterns."""
    return set(load.source.select[:1]) | (set() if load.source.stream == "*" else {load.destination.path})


class Import:
    """Collects the config for a project that has this `loader`, and the names that are `taken`."""

    def __init__(self, loader: str, executable_of: Callable[[str], str], taken: set[str]) -> None:
        self._loader, self._executable_of, self._taken = loader, executable_of, taken
        self._tasks: list[_Task] = []
        self._jobs: list[Json] = []
        self._secrets = [Secrets("")]  # the first has the connections' variables
        self._count = 0
        self.warnings: list[str] = []
        #: The extractors that each imported copy became, by its label.
        self.imported: dict[str, list[str]] = defaultdict(list)

    def add(self, export: Export) -> None:
        self.warnings += export.unreadable
        for name in export.pipelines:
            self._add_pipeline(name, export)
        for name, eventstream in export.eventstreams.items():
            self._add_eventstream(name, eventstream)
        self._separate_tables()
        if self._tasks:
            self.warnings.append(_TYPES_NOTE)

    def config(self) -> Json:
        extractors, loaders = map(self._extractor, self._tasks), map(self._loader_of, self._tasks)
        return {"plugins": {"extractors": list(extractors), "loaders": list(loaders)}, "jobs": self._jobs}

    def variables(self, config: Json) -> dict[str, str]:
        """What each variable that the config needs must hold."""
        used = set(re.findall(r"\$\{(\w+)\}", json.dumps(config)))
        found = {name: meaning for one in self._secrets for name, meaning in one.variables.items() if name in used}
        needs = ((f"tap {task.name} {name}", meaning) for task in self._tasks for name, meaning in task.needs.items())
        return {variable_name(name): meaning for name, meaning in needs} | found

    def _add_pipeline(self, name: str, export: Export) -> None:
        pipeline, first = Pipeline(name, export, self.warnings), len(self._tasks)
        groups: dict[str, tuple[str, Secrets, list[_Task]]] = {}
        streams: set[str] = set()
        for step in pipeline.copies():
            self._count_copy()
            label = name if pipeline.is_copy_job else step.label
            if label not in groups:
                base = self._free_name(
                    name if pipeline.is_copy_job else str(step.activity.get("name")), "tap-", "target-"
                )
                groups[label] = base, Secrets(f"tap-{base}"), []
            (base, secrets, tasks), warnings = groups[label], list[str]()
            copy = Copy(step.activity, export, pipeline.scope(step, secrets, warnings), warnings)
            try:
                load = copy_activities.load(copy, step, pipeline, base, streams, self._secrets[0])
            except UnsupportedError as reason:
                self.warnings.append(f"{step.label}: Not imported, because {reason}")
                if not tasks:  # leave its name for another
                    self._taken -= {f"tap-{base}", f"target-{base}"}
                    del groups[label]
                continue
            if not (task := next((one for one in tasks if one.takes(load, step.held_back, copy.needs)), None)):
                free = self._free_name(base, "tap-", "target-") if tasks else base
                tasks.append(task := _Task(free, label, step.held_back, copy.needs))
                self._tasks.append(task)
            task.add(load)
            self.imported[step.label].append(f"tap-{task.name}")
            self.warnings += [f"{label}: {warning}" for warning in warnings]
        self._secrets += [secrets for _, secrets, _ in groups.values()]
        self._add_job(name, self._tasks[first:])

    def _add_eventstream(self, name: str, eventstream: Json) -> None:
        routes = list(eventstreams.routes(eventstream))
        if not routes:
            self.warnings.append(f"{name}: Not imported, because it has no destination. Add a lakehouse as one.")
        for route in routes:
            self._count_copy()
            label, needs, warnings = f"{name} / {route.label}", dict[str, str](), list[str]()
            try:
                load = eventstreams.load(route, needs, warnings)
            except UnsupportedError as reason:
                self.warnings.append(f"{label}: Not imported, because {reason}")
                continue
            task = _Task(self._free_name(name, "tap-", "target-"), label, None, needs, [load])
            self._tasks.append(task)
            self._add_job(name, [task])  # a follower never ends, so each has its own
            self.imported[label].append(f"tap-{task.name}")
            self.warnings += [f"{label}: {warning}" for warning in warnings]

    def _count_copy(self) -> None:
        self._count += 1
        if self._count > MAX_COPIES or len(self._tasks) > MAX_EXTRACTORS:
            cause = f"There are more than {MAX_COPIES:,} copies, or they need more than {MAX_EXTRACTORS:,} extractors."
            raise ConnectorError(cause, "Import fewer at a time.")

    def _add_job(self, name: str, tasks: list[_Task]) -> None:
        commands = []
        for task in tasks:
            command = f"tap-{task.name} target-{task.name}"
            if task.held_back:
                self.warnings.append(f"{task.label}: Left out of the job, because {task.held_back}. It is `{command}`.")
            else:
                commands.append(command)
        if commands:
            self._jobs.append({"name": self._free_name(name, ""), "tasks": commands})

    def _separate_tables(self) -> None:
        """Add a suffix to tables that were separate in Fabric, as in two lakehouses, but would have one name here.

        Copies that did share a table in Fabric get `allow_new_source`, since the target refuses a second source.
        """
        writers = defaultdict[tuple[str, str], dict[object, list[tuple[_Task, Json]]]](lambda: defaultdict(list))
        for task in self._tasks:
            for load in (one for one in task.loads if "table" in one.destination.settings):
                found = load.destination
                is_hub = load.source.tap is eventstreams.TAP  # a table holds the events of one hub
                origin = task.name if is_hub else (found.lakehouse, found.name.lower())
                writers[found.path][origin].append((task, found.settings))
        taken = set(writers)
        for (schema, _), origins in writers.items():
            for at, pairs in enumerate(origins.values()):
                table, loaders = pairs[0][1]["table"], ", ".join(f"target-{task.name}" for task, _ in pairs)
                changes: Json = {}
                if at:
                    names = (f"{table}_{number}" for number in count(2))
                    changes["table"] = free = next(name for name in names if (schema, name.lower()) not in taken)
                    taken.add((schema, free.lower()))
                    self.warnings.append(f"{table}: Another table has that name here, so it is {free} for {loaders}.")
                if len(pairs) > 1:
                    changes["allow_new_source"] = True
                    self.warnings.append(
                        f"{table}: As in Fabric, several copies load it, so allow_new_source is set: {loaders}."
                    )
                for _, settings in pairs:
                    settings.update(changes)

    def _extractor(self, task: _Task) -> Json:
        source = task.loads[0].source
        settings: list[Json] = [{"name": one} | _KINDS.get(one, {}) for one in source.tap.settings]
        settings += [{"name": one, "sensitive": True} | _KINDS.get(one, {}) for one in source.tap.secrets]
        # It inherits nothing. Meltano would hand it the parent's variables, and so send one source's key to another.
        plugin = {
            "name": f"tap-{task.name}",
            "namespace": f"tap_{task.name}".replace("-", "_"),
            "executable": self._executable_of(source.tap.name),
            "capabilities": ["about", "catalog", "discover", "state", "stream-maps", "structured-logging"],
            "use_cached_catalog": False,
            "settings": settings,
            "config": for_meltano(source.shared | _merged(load.source.config for load in task.loads)),
        }
        return plugin | only_set({"select": _merged({"": load.source.select} for load in task.loads)[""]})

    def _loader_of(self, task: _Task) -> Json:
        streams = {load.source.stream: load.destination.settings for load in task.loads}
        config = only_set({"default_target_schema": task.loads[0].destination.schema, "streams": streams})
        config["unnest"] = False  # Fabric stores nested values as JSON text, whatever the parent loader does
        return {"name": f"target-{task.name}", "inherit_from": self._loader, "config": for_meltano(config)}

    def _free_name(self, wanted: str, *prefixes: str) -> str:
        names = (slug(wanted) + f"-{number}" * (number > 1) for number in count(1))
        name = next(name for name in names if not any(prefix + name in self._taken for prefix in prefixes))
        self._taken.update(prefix + name for prefix in prefixes)
        return name


def _merged(configs: Iterable[Json]) -> Json:
    """Join the streams' settings, each of which is an object or a list."""
    merged: dict[str, Any] = {}
    for name, value in (item for config in configs for item in config.items()):
        if isinstance(value, dict):
            merged.setdefault(name, {}).update(value)
        else:
            merged.setdefault(name, []).extend(value)
    return {name: _unique(value) if isinstance(value, list) else value for name, value in merged.items()}


def _unique(values: list[Any]) -> list[Any]:
    return list({str(value): value for value in values}.values())
