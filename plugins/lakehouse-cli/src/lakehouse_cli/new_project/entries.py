"""Adds a source's extractor, loader, job and schedule to a project."""

import json
import os
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from filelock import FileLock

from lakehouse_cli.new_project import connectors
from lakehouse_cli.new_project.source import Source, variables_of
from lakehouse_cli.project import yaml_edit
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.files import DOTENV, replace_files, with_variables
from lakehouse_cli.project.meltano_project import VARIANT, Launch, Project
from lakehouse_cli.project.variables import variable_name
from lakehouse_kit import ConnectorError

_OTHER_NAME = "Choose another with --name."


class Connector:
    """The first of the taps that is installed, as this project reaches it."""

    def __init__(self, project: Project, taps: tuple[str, ...]) -> None:
        for tap in taps:
            if found := _locate(project, tap):
                break
        else:
            raise ConnectorError(f"This source needs {taps[0]}, which is not installed.", "See docs/install.md.")
        #: `executable` is for the extractor's entry, where the lock file's own would not be found.
        self.name, (self.path, self.executable) = tap, found
        lock = connectors.lock_path(project.root, "extractors", tap)
        self.definition: dict[str, Any] = (
            json.loads(lock.read_bytes()) if lock.exists() else connectors.definition(connectors.about(self.path))
        )


class NewEntries:
    """What a source adds to the project. It is refused at once if its name is in use."""

    def __init__(self, context: CliContext, name: str, source: Source, connector: Connector) -> None:
        self._project, self._source, self._connector = context.project, source, connector
        self.name, self.extractor, self.loader = name, f"tap-{name}", f"target-{name}"
        self.schema = name.replace("-", "_")
        if not (parent := context.loader):
            raise ConnectorError("meltano.yml has no lakehouse loader.", "Make a project with `lakehouse init DIR`.")
        self._config, self.variables = source.split(self.extractor, connector.definition)
        self._check_name()
        settings = context.target_settings()
        is_there = "://" in settings.uri or Path(settings.uri).is_dir()
        if is_there and context.lakehouse().is_table(f"Tables/{self.schema}"):
            raise ConnectorError(
                f"The lakehouse has a table {self.schema}, so no schema can have that name.", _OTHER_NAME
            )
        config: dict[str, Any] = {"default_target_schema": self.schema}
        if "batch_config" in source.config and not settings.delete_batch_files:
            config["delete_batch_files"] = True
        self._loader = {"name": self.loader, "inherit_from": parent, "config": config}

    @property
    def launch(self) -> Launch:
        root, variables = self._project.root, self._project.shared_variables()
        return Launch(self._connector.path, root, variables, self._source.resolved(str(root)), None)

    def save(self, patterns: tuple[str, ...], interval: str | None) -> list[Path]:
        """Return the files that have changed."""
        project, connector = self._project, self._connector
        # With a variant, Meltano inherits from the lock file, and not from the project's entry of that name.
        extractor: dict[str, Any] = {"name": self.extractor, "inherit_from": connector.name}
        extractor["variant"] = VARIANT
        extras: dict[str, Any] = {"executable": connector.executable, "config": self._config}
        extras["select"] = [pattern.replace(".", r"\.") + ".*" for pattern in patterns]
        items: dict[tuple[str, ...], object] = {
            ("plugins", "extractors"): extractor | {key: value for key, value in extras.items() if value},
            ("plugins", "loaders"): self._loader,
            ("jobs",): {"name": self.name, "tasks": [f"{self.extractor} {self.loader}"]},
        }
        if interval:
            items["schedules",] = {"name": self.name, "job": self.name, "interval": interval}
        locks = connectors.lock_file(project.root, connector.definition)
        contents = {path: text.encode() for path, text in locks.items() if not path.exists()}
        project.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(project.folder / "add-source.lock"):
            self._check_name()  # again, since the test took time
            if self.variables:
                contents[project.root / DOTENV] = with_variables(project.root / DOTENV, self.variables, "\n")
            text = project.files[0].read_bytes().decode()
            for path, item in items.items():
                text = yaml_edit.append(text, path, item)
            return replace_files(contents | {project.files[0]: text.encode()})

    def _check_name(self) -> None:
        """The files are read afresh. Meltano makes variables of names, so `_` and `-` count as one, and so do cases."""
        if self.extractor in connectors.TAPS:
            raise ConnectorError(f"{self.extractor} is the name of a connector.", _OTHER_NAME)
        for path in self._project.files:
            content = yaml.safe_load(path.read_bytes()) or {}
            lists = [*(content.get("plugins") or {}).values(), content.get("jobs"), content.get("schedules")]
            for entry in (entry for entries in lists for entry in entries or ()):
                if variable_name(str(entry["name"])) in map(variable_name, (self.name, self.extractor, self.loader)):
                    raise ConnectorError(f"{path.name} already has the name {entry['name']!r}.", _OTHER_NAME)
        # A variable that another source has left would become a setting, and send its password to this server.
        wanted = {*variables_of(self.extractor, self._connector.definition), *self.variables}
        for variable in sorted(wanted & self._project.shared_variables().keys()):
            where = "the environment" if variable in os.environ else f"{DOTENV} or meltano.yml"
            remedy = f"Remove it if no source uses it, or choose another name than {self.name} with --name."
            raise ConnectorError(f"{variable} is already set in {where}, and the new source would take it.", remedy)
        # TAP_SHOP_AUTH_PASSWORD is the `password` of tap-shop-auth, and also the `auth.password` of tap-shop.
        for other in self._project.extractors:
            for variable in sorted(wanted & self._project.setting_variables(other)):
                raise ConnectorError(f"{other} and {self.extractor} would both take {variable}.", _OTHER_NAME)


def _locate(project: Project, tap: str) -> tuple[str, str | None] | None:
    """Return the tap's path, and the `executable` that leads Meltano to it if its name alone does not."""
    root = project.root
    for plugin in ([tap] if tap in project.extractors else []) + project.loaders:  # its own entry, or one beside it
        executable = PurePosixPath(project.executable(plugin)).with_name(tap)
        if folder := project.bin_folder(plugin):
            executable = PurePosixPath(Path(os.path.relpath(folder / executable, root)).as_posix())
        if len(executable.parts) > 1 and (path := shutil.which(root / executable)):
            return str(path), str(executable)
    venv = project.shared_variables().get(connectors.VENV_VARIABLE)
    if path := connectors.find(tap, Path(venv, connectors.SCRIPTS.name)) if venv else shutil.which(tap):
        return path, None
    return (path, path) if (path := connectors.find(tap)) else None
