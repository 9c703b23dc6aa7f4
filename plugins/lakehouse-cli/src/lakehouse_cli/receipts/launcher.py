"""Gives an extractor a launcher: a shell script in the project that runs its tap under `with-receipts`.

Meltano's `executable` takes no arguments and no variables, and for a plugin with a `pip_url` it is relative to the
`bin` folder of the plugin's environment. So `executable` becomes the relative path from there to the launcher. That
path is the same in every clone, and neither `pip_url` nor the tap's environment changes.
"""

import os
import shlex
from importlib.resources import files
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import msgspec

from lakehouse_cli.project import yaml_edit
from lakehouse_cli.project.files import replace_files
from lakehouse_cli.project.meltano_project import Project
from lakehouse_kit import ConnectorError

FOLDER = PurePosixPath("plugins/with-receipts")
_ORIGINAL_PREFIX = "# Original: "


class Original(msgspec.Struct, frozen=True):
    """The extractor's executable before it had a launcher."""

    executable: str
    is_set: bool  # in the extractor's own entry, and not by its parent or its lock file


def command_for(extractor: str, *options: str) -> str:
    return shlex.join(["lakehouse", "add-receipts", *options, extractor])


def launcher_of(project: Project, extractor: str) -> Path | None:
    """Return the launcher that the extractor's `executable` names, if it names one."""
    executable = PurePosixPath(project.executable(extractor))
    return project.root / FOLDER / executable.name if executable.match(f"{FOLDER}/*") else None


def fault_of(project: Project, extractor: str) -> str | None:
    """Say why Meltano would not start the launcher that the extractor was given."""
    if launcher := launcher_of(project, extractor):
        if _leads_to(project, extractor, project.executable(extractor), launcher) and os.access(launcher, os.X_OK):
            return None
        return f"Meltano cannot start {FOLDER / launcher.name}. Run: {command_for(extractor)}"
    if (launcher := _new_launcher(project, extractor)).exists() and not _users_of(project, launcher):
        cause = f"Its `executable` no longer names {FOLDER / launcher.name}, as happens after `meltano add`."
        return f"{cause} Delete that file, or run: {command_for(extractor)}"
    return None


def add(project: Project, extractor: str) -> list[Path]:
    """Write or repair the extractor's launcher. Return the files that have changed."""
    if launcher := launcher_of(project, extractor):
        extractor, original = project.executable_sources(extractor)[-1], _original_in(launcher)
    else:
        launcher = _new_launcher(project, extractor)
        original = Original(project.executable(extractor), project.sets_executable(extractor))
        for other in _users_of(project, launcher):
            raise ConnectorError(f"{other} already uses {launcher}.", "Rename that file, also in its `executable`.")
    environment = project.bin_folder(extractor)
    executable = os.path.relpath(launcher, environment or project.root)
    for heir in project.extractors:
        if extractor in project.executable_sources(heir) and not _leads_to(project, heir, executable, launcher):
            cause = f"{heir} inherits its executable from {extractor}, but only one of them has a pip_url."
            raise ConnectorError(cause, f"Add `executable: {original.executable}` to {heir} first.")
    edits = {launcher: _script(original, is_installed=environment is not None)}
    changed = replace_files(edits | _set_executable(project, extractor, executable))
    if not os.access(launcher, os.X_OK):
        launcher.chmod(0o755)
        changed.append(launcher)
    return list(dict.fromkeys(changed))


def remove(project: Project, extractor: str) -> list[Path]:
    """Give the extractor its own executable back. Return the files that have changed."""
    if not (launcher := launcher_of(project, extractor)):
        return []
    if (parent := project.executable_sources(extractor)[-1]) != extractor:
        remedy = f"Run `{command_for(parent, '--remove')}`, which also affects the others that inherit from it."
        raise ConnectorError(f"{extractor} inherits with-receipts from {parent}.", remedy)
    original = _original_in(launcher)
    changed = replace_files(_set_executable(project, extractor, original.executable if original.is_set else None))
    if all(extractor in project.executable_sources(user) for user in _users_of(project, launcher)):
        launcher.unlink()
        changed.append(launcher)
    return changed


def _new_launcher(project: Project, extractor: str) -> Path:
    return project.root / FOLDER / f"{quote(extractor, safe='')}.sh"


def _users_of(project: Project, launcher: Path) -> list[str]:
    return [name for name in project.extractors if launcher_of(project, name) == launcher]


def _leads_to(project: Project, extractor: str, executable: str, launcher: Path) -> bool:
    return Path(os.path.normpath((project.bin_folder(extractor) or project.root) / executable)) == launcher


def _script(original: Original, *, is_installed: bool) -> bytes:
    """Return a launcher that finds the tap where Meltano would."""
    folder = '"$VIRTUAL_ENV"/bin/' if is_installed else '"$MELTANO_PROJECT_ROOT"/' if "/" in original.executable else ""
    tap = ("" if original.executable.startswith("/") else folder) + shlex.quote(original.executable)
    before, _, after = files(__package__).joinpath("launcher.sh.in").read_text().partition("__TAP__")
    comment = _ORIGINAL_PREFIX + msgspec.json.encode(original).decode()
    return (before.replace("# __ORIGINAL__", comment) + tap + after).encode()


def _original_in(launcher: Path) -> Original:
    try:
        line = launcher.read_text().partition(_ORIGINAL_PREFIX)[2].partition("\n")[0]
        return msgspec.json.decode(line, type=Original)
    except (FileNotFoundError, msgspec.DecodeError):
        remedy = "Restore it from version control, or set the extractor's `executable` to the tap's own name again."
        raise ConnectorError(f"The launcher {launcher} is missing or damaged.", remedy) from None


def _set_executable(project: Project, extractor: str, executable: str | None) -> dict[Path, bytes]:
    """Return the project file that has the extractor, with its new content."""
    for path in project.files:
        if (text := yaml_edit.set_executable(path.read_bytes().decode(), extractor, executable)) is not None:
            return {path: text.encode()}
    raise ConnectorError(f"No project file has an entry with `name: {extractor}`.", "Write the name in its entry.")
