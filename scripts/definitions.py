"""`make definitions`: writes each connector's Meltano definition, and the settings table in its README."""

import sys
from pathlib import Path

from lakehouse_cli.new_project import connectors
from lakehouse_cli.project.definition import utility_definition
from lakehouse_kit.definitions import settings_table

PROJECT = Path(__file__).resolve().parent.parent
PACKAGES = sorted([*PROJECT.glob("taps/*/"), *PROJECT.glob("targets/*/")])
HEADING = "\n## Settings\n"


def generated(package: Path) -> dict[Path, str]:
    about = connectors.about(str(connectors.SCRIPTS / package.name))
    lock = connectors.lock_file(PROJECT, connectors.definition(about))
    readme = (package / "README.md").read_text(encoding="utf-8").partition(HEADING)[0]
    return lock | {package / "README.md": f"{readme}{HEADING}\n{settings_table(about)}\n"}


if __name__ == "__main__":
    files = connectors.lock_file(PROJECT, utility_definition())
    for package in PACKAGES:
        if package.name in (sys.argv[1:] or [package.name]):
            files |= generated(package)
    for path, text in files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
