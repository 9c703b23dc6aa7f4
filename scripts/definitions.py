"""`make definitions`: writes each connector's Meltano definition, and the settings table in its README."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from lakehouse_cli.project.definition import utility_definition
from lakehouse_kit.definitions import meltano_definition, settings_table

PROJECT = Path(__file__).resolve().parent.parent
PACKAGES = sorted([*PROJECT.glob("taps/*/"), *PROJECT.glob("targets/*/")])
MELTANO_NAMES = {"target-lakehouse-delta": "target-lakehouse"}
HEADING = "\n## Settings\n"


def lock_file(definition: dict[str, Any]) -> dict[Path, str]:
    path = PROJECT / "plugins" / definition["plugin_type"] / f"{definition['name']}--lakehouse.lock"
    # One line for each setting.
    return {path: re.sub(r"\n {6}|\n {4}(?=})", " ", json.dumps(definition, indent=2)) + "\n"}


def generated(package: Path) -> dict[Path, str]:
    command = [str(Path(sys.executable).with_name(package.name)), "--about", "--format", "json"]
    about = json.loads(subprocess.check_output(command))
    definition = meltano_definition(about, "lakehouse", name=MELTANO_NAMES.get(package.name, package.name))
    readme = (package / "README.md").read_text(encoding="utf-8").partition(HEADING)[0]
    return lock_file(definition) | {package / "README.md": f"{readme}{HEADING}\n{settings_table(about)}\n"}


if __name__ == "__main__":
    files = lock_file(utility_definition())
    for package in PACKAGES:
        if package.name in (sys.argv[1:] or [package.name]):
            files |= generated(package)
    for path, text in files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
