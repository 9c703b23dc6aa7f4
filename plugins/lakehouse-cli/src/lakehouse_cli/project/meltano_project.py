"""Reads the project with Meltano's own code, so that includes, environments and `.env` count as in a run."""

import asyncio
import json
import logging
import os
import sys
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

import psutil
import structlog
from dotenv import dotenv_values
from meltano.core.plugin.base import PluginType
from meltano.core.plugin.project_plugin import ProjectPlugin
from meltano.core.plugin.settings_service import PluginSettingsService
from meltano.core.project import Project as MeltanoProject
from meltano.core.project_settings_service import ProjectSettingsService
from meltano.core.schedule import CRON_INTERVALS
from meltano.core.setting_definition import json_dumps
from meltano.core.utils import expand_env_vars

from lakehouse_cli.project.log_parsing import TIMED_OUT, discovery_error
from lakehouse_kit import ConnectorError, ErrorKind, add_if_secret, add_secret, describe, nearest
from lakehouse_kit.cloud.key_vault import redact_referenced

TARGET = "target-lakehouse-delta"
UTILITY = "lakehouse"
VARIANT = "lakehouse"
_LOG_CONFIG_VARIABLES = ("SINGER_SDK_LOG_CONFIG", "LOGGING_CONF_FILE")


class Load(NamedTuple):
    extractor: str
    loader: str


class Job(NamedTuple):
    name: str
    loads: list[Load]
    only_loads: bool  # it has no other step, such as a mapper or dbt


class ScheduleEntry(NamedTuple):
    name: str
    job: str | None  # None if it names an extractor and a loader
    interval: object
    env: dict[str, str]


class Launch(NamedTuple):
    """What Meltano would start a plugin with."""

    executable: str
    folder: Path
    env: dict[str, str]
    config: dict[str, Any]
    catalog: dict[str, Any] | None


class _ReadOnlySettings(ProjectSettingsService):
    def ensure_project_id(self) -> None:
        """Meltano would write a missing id to meltano.yml, and fail because the project is read-only."""


class _NoHub:
    """Meltano looks up a plugin that has no lock file on its Hub, which does not have ours."""

    def find_definition(self, plugin_type: PluginType, name: str, variant_name: str | None = None) -> NoReturn:
        remedy = "`lakehouse init .`" if variant_name == VARIANT else "`meltano lock`"
        cause = f"The {plugin_type.singular} {name} has no lock file in plugins/{plugin_type}."
        raise ConnectorError(cause, f"Check its name and variant, and run {remedy} in the project.")


class _ReadOnlyProject(MeltanoProject):
    """Meltano's project, without the repairs that it makes while reading."""

    hub_service = cast("Any", _NoHub())

    @cached_property
    def settings(self) -> ProjectSettingsService:
        return _ReadOnlySettings(self)


class Project:
    """The plugins and jobs of one environment. No other class uses Meltano's code."""

    def __init__(self, root: Path, environment: str | None) -> None:
        _silence_meltano()
        self.root = root
        with _project_errors():
            self._meltano = project = _ReadOnlyProject(root, readonly=True)
            chosen = environment or os.environ.get("MELTANO_ENVIRONMENT")
            chosen = chosen or project.dotenv_env.get("MELTANO_ENVIRONMENT")
            self.environment: str | None = chosen or project.settings.get("default_environment")
            if self.environment:
                project.activate_environment(self.environment)
            self._plugins = {plugin.name: plugin for plugin in project.plugins.plugins(ensure_parent=False)}
            self._tasks = {job.name: list(filter(None, job.flat_args)) for job in project.meltano.jobs}
        #: Where this command keeps its own files, beside Meltano's.
        self.folder = project.sys_dir_root / "lakehouse"
        self.plugin_names, self.job_names = list(self._plugins), list(self._tasks)
        self.extractors = self._names(PluginType.EXTRACTORS)
        self.all_loaders = self._names(PluginType.LOADERS)
        self.has_utility = UTILITY in self._names(PluginType.UTILITIES)

    @property
    def loaders(self) -> list[str]:
        """The loaders that write to a lakehouse."""
        return [name for name in self.all_loaders if self.program(name) == TARGET]

    @property
    def files(self) -> list[Path]:
        """meltano.yml, and the files that it includes."""
        return [self._meltano.meltanofile, *self._meltano.project_files.include_paths]

    @property
    def database_uri(self) -> str:
        """The address of Meltano's system database."""
        return str(self._meltano.settings.get("database_uri"))

    @property
    def command(self) -> list[str]:
        """Starts `lakehouse` for this project and environment. -P keeps the modules of the current folder out of it."""
        options = [f"--project={self.root}", *([f"--environment={self.environment}"] if self.environment else [])]
        return [sys.executable, "-P", "-m", "lakehouse_cli", *options]

    @property
    def schedules(self) -> list[ScheduleEntry]:
        with _project_errors():
            return [
                ScheduleEntry(
                    str(one.name),
                    getattr(one, "job", None),
                    one.interval,
                    {str(name): str(value) for name, value in one.env.items()},
                )
                for one in self._meltano.meltano.schedules
            ]

    def job(self, name: str) -> Job:
        steps = self._tasks[known(name, self.job_names, "job")]
        ends = [step for step in steps if step in self.extractors or step in self.all_loaders]
        loads = [Load(*pair) for pair in zip(ends[::2], ends[1::2], strict=False)]
        return Job(name, loads, only_loads=len(steps) == 2 * len(loads))

    def unknown_steps(self, job: str) -> list[str]:
        mappers = [self._plugins[name] for name in self._names(PluginType.MAPPERS)]
        mappings = [mapper.extra_config.get("_mapping_name") for mapper in mappers]
        mappings += [entry["name"] for mapper in mappers for entry in mapper.extra_config.get("_mappings") or ()]
        return [step for step in self._tasks[job] if step.partition(":")[0] not in (*self._plugins, *mappings)]

    def executable(self, name: str) -> str:
        return str(self._plugin(name).executable)

    def sets_executable(self, name: str) -> bool:
        """Whether the plugin's own entry has an `executable`."""
        return bool(cast("Any", self._plugin(name)).is_attr_set("executable"))

    def executable_sources(self, name: str) -> list[str]:
        """Return the plugin's name, and then those of the project's plugins through which it inherits `executable`."""
        parent = self._plugin(name).parent
        is_inherited = isinstance(parent, ProjectPlugin) and not self.sets_executable(name)
        return [name, *(self.executable_sources(parent.name) if parent and is_inherited else ())]

    def bin_folder(self, name: str) -> Path | None:
        """Return the folder that `executable` is relative to, if Meltano installs the plugin."""
        plugin = self._plugin(name)
        environment = self._meltano.dirs.venvs(plugin.type, plugin.plugin_dir_name, make_dirs=False)
        return environment.resolve() / "bin" if plugin.pip_url else None

    def program(self, name: str) -> str:
        return Path(self.executable(name)).stem

    def capabilities(self, name: str) -> list[str]:
        return [str(capability) for capability in self._plugin(name).capabilities]

    def is_kit_tap(self, name: str) -> bool:
        """Whether the extractor's Meltano definition shows that it is built on the kit."""
        with suppress(ConnectorError):  # a definition that cannot be read shows nothing
            plugin = self._plugin(name)
            # The lock files of our own taps may be older than the setting.
            return plugin.variant == VARIANT or any(one.name == "ad_hoc" for one in plugin.all_settings)
        return False

    def config(self, name: str) -> dict[str, Any]:
        """The plugin's settings. Its secrets are redacted from now on."""
        with _project_errors():
            settings = PluginSettingsService(self._meltano, self._plugin(name))
            config = {}
            for setting, found in _read_settings(settings, name).items():  # slow, so it is asked once
                is_secret = bool(found["setting"] and found["setting"].is_redacted)
                _add_secrets(setting, found["value"], is_secret=is_secret)
                config[setting] = found["setting"].post_process_value(found["value"])
            # The plugin gets them as JSON. Until then they have the YAML parser's own types, such as its float.
            return dict(json.loads(json_dumps(settings.process_config(config))))

    def redact_secrets(self, name: str) -> None:
        """Redact the plugin's secrets from now on, also those in Key Vault. Call it before showing the plugin's log."""
        redact_referenced(self.config(name), lambda: self.variables(name))

    def variables(self, name: str) -> dict[str, str]:
        """The environment that Meltano would give the plugin, with `.env` and each `env` of meltano.yml."""
        from meltano.core.plugin_invoker import invoker_factory

        with _project_errors():
            return invoker_factory(self._meltano, self._plugin(name)).env()

    def shared_variables(self) -> dict[str, str]:
        """The environment of a plugin that has no `env` of its own. `.env` is read afresh."""
        with _project_errors():
            project = self._meltano
            dotenv = {name: value for name, value in dotenv_values(project.dotenv).items() if value is not None}
            variables = dotenv | project.settings.env
            return {**variables, **expand_env_vars(project.environment.env if project.environment else {}, variables)}

    def setting_variables(self, name: str) -> set[str]:
        """The variables from which Meltano takes the plugin's settings."""
        plugin = self._plugin(name)
        return {one.key for setting in plugin.all_settings for one in setting.env_vars(plugin.env_prefixes())}

    def has_catalog_rules(self, name: str) -> bool:
        """Whether the project has the extractor read anything other than all that it discovers."""
        with _project_errors():
            extras = PluginSettingsService(self._meltano, self._plugin(name)).as_dict(extras=True)
        return extras["_select"] != ["*.*"] or any(extras[key] for key in ("_select_filter", "_metadata", "_catalog"))

    def uses_change_log(self, name: str) -> bool:
        """Whether the extractor's settings or its `metadata` ask for LOG_BASED replication."""
        with _project_errors():
            metadata = PluginSettingsService(self._meltano, self._plugin(name)).get("_metadata")
        return "LOG_BASED" in str([self.config(name), metadata])

    def has_state_file(self, name: str) -> bool:
        """Whether the extractor's `state` names a file, which Meltano then gives it in place of its saved state."""
        with _project_errors():
            return bool(PluginSettingsService(self._meltano, self._plugin(name)).get("_state"))

    def last_catalog(self, name: str) -> dict[str, Any]:
        """Return the catalog that Meltano gave the extractor in its last run here, or else an empty one."""
        with suppress(OSError, ValueError):
            return dict(json.loads(self._meltano.dirs.run(name, "tap.properties.json", make_dirs=False).read_bytes()))
        return {}

    def state_ids(self) -> list[str]:
        with self._state_backend() as backend:
            return list(backend.get_state_ids())

    def state(self, state_id: str) -> dict[str, Any]:
        """Return the Singer state that the next run would get."""
        with self._state_backend() as backend:
            saved = backend.get(state_id)
            return dict(json.loads(saved.json_merged()).get("singer_state", {}) if saved else {})

    def set_state(self, state_id: str, state: dict[str, Any]) -> None:
        from meltano.core.state_store import MeltanoState

        with self._state_backend() as backend:
            backend.update(MeltanoState(state_id, partial_state={}, completed_state={"singer_state": state}))

    @contextmanager
    def _state_backend(self) -> Iterator[Any]:
        from meltano.core.db import project_engine
        from meltano.core.state_store import SYSTEMDB, state_store_manager_from_project_settings

        settings = self._meltano.settings
        try:
            with chdir(self.root), ExitStack() as stack:
                is_in_database = settings.get("state_backend.uri") == SYSTEMDB
                session = stack.enter_context(project_engine(self._meltano)[1]()) if is_in_database else None
                yield stack.enter_context(state_store_manager_from_project_settings(settings, session))
        except Exception as error:
            cause = describe(getattr(error, "orig", None) or error).rstrip(".")
            raise ConnectorError(f"Meltano's state backend cannot be reached ({cause}).") from error

    def launch(self, name: str, scratch: Path, *, discover: bool, seconds: float | None) -> Launch:
        """Prepare a tap's start, with `discover` also its catalog. Only `scratch` is written to."""
        from meltano.core.plugin_invoker import invoker_factory

        self.redact_secrets(name)
        plugin = self._plugin(name)
        discover = discover and not {"catalog", "properties"}.isdisjoint(self.capabilities(name))

        async def prepare() -> Launch:
            invoker = invoker_factory(self._meltano, plugin, run_dir=scratch)
            async with invoker.prepared(cast("Any", None)):  # no session, so no setting from the system database
                catalog = json.loads(await _discover_within(seconds, invoker.dump("catalog"))) if discover else None
                config, env = dict(invoker.plugin_config_processed), invoker.env()
                if invoker.get_log_parser():
                    await plugin.setup_logging_hook(invoker)
                else:  # Meltano's plain format would drop each line's level
                    env = {key: value for key, value in env.items() if key not in _LOG_CONFIG_VARIABLES}
                return Launch(str(invoker.exec_path()), self.root, env, config, catalog)

        try:
            with chdir(self.root):
                return asyncio.run(prepare())
        except Exception as error:
            raise ConnectorError(f"{name} could not start: {discovery_error(str(error))}") from error

    def _names(self, kind: PluginType) -> list[str]:
        return [name for name, plugin in self._plugins.items() if plugin.type is kind]

    def _plugin(self, name: str) -> ProjectPlugin:
        with _project_errors():
            return self._meltano.plugins.ensure_parent(self._plugins[known(name, self.plugin_names, "plugin")])


def find_root(folder: str | None) -> Path | None:
    if folder := folder or os.environ.get("MELTANO_PROJECT_ROOT"):
        if not (Path(folder) / "meltano.yml").is_file():
            raise ConnectorError(f"There is no meltano.yml in {folder}.", "Give the project's folder as --project.")
        return Path(folder).resolve()
    return next((path for path in (Path.cwd(), *Path.cwd().parents) if (path / "meltano.yml").is_file()), None)


def cron_expression(interval: str) -> str | None:
    """Expand Meltano's aliases, such as @daily. Return None for a schedule that never fires."""
    return CRON_INTERVALS.get(interval, interval) or None


def known(name: str, names: list[str], kind: str) -> str:
    if name in names:
        return name
    remedy = f"Did you mean {nearest(name, names)!r}?" if names else "Add one."
    raise ConnectorError(f"meltano.yml has no {kind} named {name!r}.", remedy)


def _silence_meltano() -> None:
    """Its failures reach us as exceptions, and the rest of its log would spoil our output."""
    structlog.configure(wrapper_class=structlog.stdlib.BoundLogger, logger_factory=structlog.stdlib.LoggerFactory())
    logger = logging.getLogger("meltano")  # its level must stay, since Meltano passes it to the taps
    logger.propagate, logger.handlers = False, [logging.NullHandler()]
    logging.getLogger("snowplow_tracker.emitters").disabled = True  # it logs even with statistics off


async def _discover_within(seconds: float | None, discovery: Coroutine[Any, Any, str]) -> str:
    """Kill the tap at the timeout, since Meltano would leave it running."""
    others = set(psutil.Process().children(recursive=True))
    task = asyncio.create_task(discovery)
    try:
        if (await asyncio.wait([task], timeout=seconds))[0]:
            return task.result()
        raise ConnectorError(TIMED_OUT)
    finally:
        for _ in range(0 if task.done() else 100):  # on a busy machine, the tap may be yet to start
            for tap in set(psutil.Process().children(recursive=True)) - others:
                with suppress(psutil.NoSuchProcess):
                    tap.kill()
            if (await asyncio.wait([task], timeout=0.1))[0]:
                task.exception()  # or asyncio would print it
                break


def _read_settings(settings: PluginSettingsService, plugin: str) -> dict[str, Any]:
    """Meltano's error for a value of the wrong kind quotes the value, which may be a secret, and names no setting."""
    with suppress(ValueError):
        return settings.config_with_metadata(extras=False)
    for definition in settings.definitions():
        try:
            settings.get(definition.name)
        except ValueError:
            kind = {"object": "a JSON object", "array": "a JSON array", "integer": "a whole number"}.get(
                str(definition.kind), "valid"
            )
            cause = f"Setting {definition.name!r} of {plugin} is not {kind}."
            remedy = "Correct or remove it, in meltano.yml, .env or the environment."
            raise ConnectorError(cause, remedy, kind=ErrorKind.CONFIGURATION) from None
    return settings.config_with_metadata(extras=False)


def _add_secrets(name: str, value: object, *, is_secret: bool) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            _add_secrets(str(key), item, is_secret=False)
    elif is_secret and isinstance(value, str):
        add_secret(value)
    else:
        add_if_secret(name.rpartition(".")[2], value)


@contextmanager
def _project_errors() -> Iterator[None]:
    try:
        yield
    except ConnectorError:
        raise
    except Exception as error:
        # A YAML error quotes the line, which may hold a secret.
        at = getattr(error.__cause__ or error, "problem_mark", None)
        reason = f"line {at.line + 1} of {at.name} is not valid YAML" if at else str(error).rstrip(".")
        raise ConnectorError(f"Cannot read the Meltano project: {reason}.", "Correct meltano.yml.") from error
