"""Writes the files of a new project."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from string import Template

from dotenv import dotenv_values

from lakehouse_cli.new_project import connectors
from lakehouse_cli.new_project.connectors import SCRIPTS, VENV_VARIABLE
from lakehouse_cli.project.definition import utility_definition
from lakehouse_cli.project.files import DOTENV, replace_files, with_lines, with_variables
from lakehouse_cli.project.meltano_project import TARGET, VARIANT
from lakehouse_kit import ConnectorError

_IGNORED = (".env", ".meltano/", ".venv/", "/lakehouse/")
_DOTENV = """\
# This machine's paths and secrets. Keep this file out of version control.

# Where alerts go: Apprise URLs, with spaces between them. Try them with `lakehouse alerts test`.
# LAKEHOUSE_ALERTS='slack://TOKEN/#data mailto://USER:PASSWORD@example.com'

# The Python environment that has the connectors. If it is missing, as in a container, they are found on the PATH.
"""


class _Template(Template):
    delimiter = "@"  # `$` is Meltano's


def installed() -> dict[str, str]:
    """Return the executable of each installed connector."""
    found = {program: path for program in (*connectors.TAPS, TARGET) if (path := connectors.find(program))}
    if TARGET not in found:
        raise ConnectorError(f"{TARGET} is neither in {SCRIPTS} nor on the PATH.", "Install it: see docs/install.md.")
    return found


def write(root: Path, executables: dict[str, str], time_zone: str) -> list[Path]:
    """Write what the project lacks, and return the files that have changed. No line of an existing file changes."""
    locks = {path: connectors.lock_path(root, *connectors.plugin_of(name)) for name, path in executables.items()}
    with ThreadPoolExecutor() as pool:
        abouts = pool.map(connectors.about, (path for path, lock in locks.items() if not os.path.lexists(lock)))
        definitions = [*map(connectors.definition, abouts)]
    texts: dict[Path, str] = {}
    for definition in (*definitions, utility_definition()):
        texts |= connectors.lock_file(root, definition)
    texts[root / "meltano.yml"] = _meltano_yml([name for name in executables if name != TARGET], time_zone)
    contents = {path: text.encode() for path, text in texts.items() if not os.path.lexists(path)}

    ignore, dotenv = root / ".gitignore", root / DOTENV
    ignored = with_lines(ignore, "").decode(errors="replace").split()
    if lines := "".join(f"{line}\n" for line in _IGNORED if line not in ignored):
        contents[ignore] = with_lines(ignore, lines)
    if VENV_VARIABLE not in dotenv_values(dotenv):
        contents[dotenv] = with_variables(dotenv, {VENV_VARIABLE: str(SCRIPTS.parent)}, _DOTENV)
    changed = replace_files(contents)
    if root / "meltano.yml" in changed:
        (root / "lakehouse").mkdir(exist_ok=True)
    return changed


def _meltano_yml(taps: list[str], time_zone: str) -> str:
    template = _Template(files(__package__).joinpath("templates/meltano.yml.in").read_text(encoding="utf-8"))
    return template.substitute(
        project_id=uuid.uuid4(),
        # Meltano expands variables in an environment's `env`, but not in the project's, nor in an `executable`.
        path=f"${{{VENV_VARIABLE}}}/{SCRIPTS.name}{os.pathsep}${{PATH}}",
        extractors="".join(f"    - {{name: {tap}, variant: {VARIANT}}}\n" for tap in taps),
        time_zone=time_zone,
    )
