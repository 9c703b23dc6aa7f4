"""Finds the installed connectors, and makes their lock files."""

import json
import re
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from lakehouse_cli.project.context import DEFAULT_LOADER
from lakehouse_cli.project.log_parsing import errors_in
from lakehouse_cli.project.meltano_project import TARGET, VARIANT
from lakehouse_kit import ConnectorError
from lakehouse_kit.definitions import meltano_definition

POSTGRES, SQL, REST, EVENTHUB = TAPS = ("tap-inventory-postgres", "tap-sql", "tap-rest-paginated", "tap-eventhub")
#: The folder of this command's executable.
SCRIPTS = Path(sysconfig.get_path("scripts"))
#: The variable in `.env` that names the environment which has the connectors.
VENV_VARIABLE = "CONNECTORS_VENV"


def find(program: str, first: Path = SCRIPTS) -> str | None:
    """Look where a run in a new project would: in one folder, and then on the PATH."""
    return shutil.which(program, path=first) or shutil.which(program)


def own_command() -> str:
    """This command as the user can type it, also after a change of folder."""
    return "lakehouse" if shutil.which("lakehouse") else shlex.quote(str(SCRIPTS / "lakehouse"))


def about(executable: str) -> dict[str, Any]:
    result = subprocess.run([executable, "--about", "--format=json"], capture_output=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        reason = " ".join(errors_in(result.stderr.decode(errors="replace"))).rstrip(".")
        raise ConnectorError(f"{executable} --about failed ({reason}).", "Install it again: see docs/install.md.")
    return dict(json.loads(result.stdout))


def definition(about: dict[str, Any]) -> dict[str, Any]:
    return meltano_definition(about, VARIANT, name=plugin_of(about["name"])[1])


def plugin_of(program: str) -> tuple[str, str]:
    """Return the connector's type and name in Meltano."""
    return ("loaders", DEFAULT_LOADER) if program == TARGET else ("extractors", program)


def lock_path(root: Path, plugin_type: str, name: str) -> Path:
    return root / "plugins" / plugin_type / f"{name}--{VARIANT}.lock"


def lock_file(root: Path, definition: dict[str, Any]) -> dict[Path, str]:
    """Return the path and the text, which has one line for each setting."""
    text = re.sub(r"\n {6}|\n {4}(?=})", " ", json.dumps(definition, indent=2)) + "\n"
    return {lock_path(root, definition["plugin_type"], definition["name"]): text}
