"""Decides which project and which lakehouse a command works on."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import msgspec

from lakehouse_cli.project.meltano_project import UTILITY, Job, Project, find_root, known
from lakehouse_cli.project.settings import UtilitySettings
from lakehouse_kit import ConnectorError
from lakehouse_kit.cloud.key_vault import resolve_secret, sign_in_with
from lakehouse_kit.config.settings import parse_settings
from target_lakehouse_delta.public import Lakehouse, TargetSettings, reaching_the_lakehouse

DEFAULT_LOADER = "target-lakehouse"
_OPTIONS_VARIABLE = "TARGET_LAKEHOUSE_STORAGE_OPTIONS"


class CliContext:
    """The project and the lakehouse that the running command's --project, --environment and --uri name."""

    def __init__(self) -> None:
        options = click.get_current_context().meta
        uri: str | None = options.get("lakehouse.uri")
        self._uri = uri and _absolute(uri, Path.cwd())
        root = find_root(options.get("lakehouse.project"))
        self._project = Project(root, options.get("lakehouse.environment")) if root else None
        self.has_project, self.has_uri = root is not None, uri is not None
        self._uris: dict[tuple[str, str | None], str] = {}  # by loader and environment
        sign_in_with(self.variables)

    def variables(self) -> dict[str, str]:
        """The environment that Meltano would give the utility, or else the loader."""
        name = UTILITY if self._project and self._project.has_utility else self.loader
        return self.project.variables(name) if name else dict(os.environ)

    @property
    def project(self) -> Project:
        if self._project is None:
            raise ConnectorError("There is no meltano.yml in or above this folder.", "Pass --project.")
        return self._project

    @cached_property
    def settings(self) -> UtilitySettings:
        if self._project and self._project.has_utility:
            return UtilitySettings.parse(self._project.config(UTILITY))
        return UtilitySettings.parse({"token": os.environ.get("LAKEHOUSE_TOKEN")})

    @property
    def loader(self) -> str | None:
        loaders = self._project.loaders if self._project else []
        if self.settings.loader:
            return known(self.settings.loader, loaders, "lakehouse loader")
        return DEFAULT_LOADER if DEFAULT_LOADER in loaders else next(iter(loaders), None)

    def loader_of(self, extractor: str) -> str | None:
        """The lakehouse loader that a job gives this extractor, or else the default."""
        loads = (load for name in self.project.job_names for load in self.project.job(name).loads)
        paired = (load.loader for load in loads if load.extractor == extractor and load.loader in self.project.loaders)
        return next(paired, self.loader)

    def target_settings(self, loader: str | None = None) -> TargetSettings:
        """Return the settings of `loader`, or else of the command's lakehouse."""
        return parse_settings(TargetSettings, self._target_config(loader), resolve_secret)

    def _target_config(self, loader: str | None = None) -> dict[str, Any]:
        config: dict[str, Any]
        if name := loader or self.loader:
            config = self.project.config(name)
            config["uri"] = _uri_in(config, self.project)
        elif self._uri:
            try:
                config = {"storage_options": msgspec.json.decode(os.environ.get(_OPTIONS_VARIABLE) or "{}")}
            except msgspec.DecodeError:
                raise ConnectorError(f"{_OPTIONS_VARIABLE} is not JSON.", "Correct it.") from None
        else:
            raise ConnectorError("No meltano.yml with a lakehouse loader is in or above this folder.", "Pass --uri.")
        return config | ({"uri": self._uri} if self._uri and not loader else {})

    def lakehouse(self, *, create: bool = False) -> Lakehouse:
        # Only loads and comparisons need the stream maps' secrets, so their vault may be down.
        settings = parse_settings(TargetSettings, self._target_config() | {"stream_map_config": None}, resolve_secret)
        if not create and "://" not in settings.uri and not Path(settings.uri).is_dir():
            raise ConnectorError(f"There is no lakehouse at {settings.uri}.", "Run a job first, or check --uri.")
        with reaching_the_lakehouse():
            lakehouse = Lakehouse(settings)
            lakehouse.files.list_with_delimiter("Tables")
        return lakehouse

    def writes_here(self, loader: str, environment: str | None) -> bool:
        """Whether the loader writes to the command's lakehouse in that environment, or with None in the command's."""
        environment = environment or self.project.environment
        if (loader, environment) not in self._uris:
            try:
                is_own = environment == self.project.environment
                project = self.project if is_own else Project(self.project.root, environment)
                self._uris[loader, environment] = _uri_in(project.config(loader), project)
            except ConnectorError:  # the project no longer has that environment
                return False
        return self._uris[loader, environment] == self._lakehouse_uri

    @cached_property
    def _lakehouse_uri(self) -> str:
        return self._uri or _uri_in(self.project.config(str(self.loader)), self.project)

    def job(self, name: str) -> Job:
        job = self.project.job(name)
        if not self._loads_here(job):
            # Sending it elsewhere would move its bookmarks past rows that its own lakehouse never got.
            raise ConnectorError(f"Job {name!r} does not load into {self._uri}.", "Drop --uri, or set the loader's.")
        return job

    def job_names(self) -> list[str]:
        """The jobs that may be started from here."""
        names = self._project.job_names if self._project else []
        return [name for name in names if self._loads_here(self.project.job(name))]

    def _loads_here(self, job: Job) -> bool:
        return not self._uri or any(
            load.loader in self.project.loaders and self._target_config(load.loader)["uri"] == self._uri
            for load in job.loads
        )


def _uri_in(config: dict[str, Any], project: Project) -> str:
    return _absolute(str(config.get("uri") or "./lakehouse"), project.root)


def _absolute(uri: str, base: Path) -> str:
    uri = uri.strip()
    return uri.rstrip("/") if "://" in uri else str((base / Path(uri).expanduser()).resolve())
