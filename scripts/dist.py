"""`make dist`: the definitions under plugins/, each with a `pip_url`, for `meltano add --from-ref`."""

import json
import logging
import os
import re
import tomllib
from pathlib import Path

from lakehouse_cli.scaffold import origin
from lakehouse_kit.runtime.command import one_line_errors


def write_definitions(project: Path, source: origin.Origin | None) -> None:
    """With no `source`, they install the wheels in dist/."""
    packages = {
        path.parent: tomllib.loads(path.read_text(encoding="utf-8"))["project"]
        for group in ("plugins", "taps", "targets")
        for path in sorted(project.glob(f"{group}/*/pyproject.toml"))
    }

    def address(folder: Path) -> str:
        if source:
            return source.of(folder.relative_to(project).as_posix())
        (wheel,) = project.glob(f"dist/{folder.name.replace('-', '_')}-*.whl")
        return wheel.resolve().as_uri()

    for lock in project.glob("plugins/*/*.lock"):
        definition = json.loads(lock.read_text(encoding="utf-8"))
        (own,) = (folder for folder, one in packages.items() if definition["executable"] in one.get("scripts", ()))
        needed = {re.split(r"[^\w-]", need)[0] for need in packages[own]["dependencies"]}
        # Each of ours is given by its address, so that no installer asks an index for it.
        folders = [*(folder for folder in packages if folder.name in needed), own]
        text = json.dumps(definition | {"pip_url": " ".join(map(address, folders))}, indent=2)
        (project / "dist" / f"{definition['name']}.json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    with one_line_errors(logging.getLogger(__name__)):
        url = os.environ.get("FROM_GIT")
        write_definitions(Path.cwd(), origin.given(url) if url else None)
