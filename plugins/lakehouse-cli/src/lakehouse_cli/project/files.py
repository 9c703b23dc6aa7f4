"""Changes a project's files while runs may be reading them."""

from io import StringIO
from pathlib import Path

from dotenv import dotenv_values

from lakehouse_cli.project.variables import dotenv_line
from lakehouse_kit import ConnectorError

DOTENV = ".env"


def replace_files(contents: dict[Path, bytes]) -> list[Path]:
    """Replace each file that differs in one step, and return those. If one cannot be written, none changes."""
    changed = [path for path, content in contents.items() if not path.exists() or path.read_bytes() != content]
    drafts: dict[Path, Path] = {}
    try:
        for path in changed:
            real = path.resolve()
            real.parent.mkdir(parents=True, exist_ok=True)
            drafts[real] = draft = real.with_name(f".{real.name}.draft")
            draft.touch(0o600 if path.name == DOTENV else 0o666)
            draft.write_bytes(contents[path])
            if real.exists():
                draft.chmod(real.stat().st_mode)
        for real, draft in drafts.items():
            draft.replace(real)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
    return changed


def with_lines(path: Path, lines: str) -> bytes:
    """Return the file's content, if it has any, with the lines at its end."""
    old = path.read_bytes() if path.exists() else b""
    return old + b"\n" * bool(old and not old.endswith(b"\n")) + lines.encode()


def with_variables(path: Path, variables: dict[str, str], heading: str) -> bytes:
    """Return the content of `.env` with the variables at its end. An unclosed quote above them would swallow one."""
    content = with_lines(path, heading + "".join(dotenv_line(*variable) for variable in variables.items()))
    if not variables.items() <= dotenv_values(stream=StringIO(content.decode())).items():
        raise ConnectorError(f"Nothing can be added to {DOTENV}, since a quote in it is not closed.", "Close it.")
    return content
