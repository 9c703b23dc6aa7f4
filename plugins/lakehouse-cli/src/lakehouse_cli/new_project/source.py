"""A source that is about to be added: its tap, its settings and its secrets."""

import re
from collections.abc import Container, Iterator
from functools import partial
from typing import Any

import msgspec

from lakehouse_cli.new_project.connectors import REST
from lakehouse_cli.project.settings import map_strings
from lakehouse_cli.project.variables import for_meltano, placeholder, variable_name
from lakehouse_kit import ConnectorError, add_secret
from lakehouse_kit.secrets import is_reference, may_be_secret

#: Stands for the project's folder in a setting.
PROJECT_ROOT = placeholder("MELTANO_PROJECT_ROOT")
_REMOVED = object()


class Secret(str):
    """A value that goes to `.env`. It is redacted from the moment that it is known."""

    def __new__(cls, value: str) -> "Secret":
        add_secret(value)
        return super().__new__(cls, value)


class Source(msgspec.Struct):
    taps: tuple[str, ...]  # those that can read it, the best first
    name: str  # what its URL suggests
    config: dict[str, Any]

    def set(self, setting: str, value: Any, definition: dict[str, Any], *, is_secret: bool = False) -> None:
        """Set a dotted setting. For an API, one that the tap has only for streams goes to the stream."""
        declared = {one["name"]: one for one in definition["settings"]}
        *groups, last = path = setting.split(".")
        is_top_level = any(name.partition(".")[0] == path[0] for name in declared)
        config = self.config if is_top_level or REST not in self.taps else self.config["streams"][0]
        for group in groups:
            if not isinstance(config := config.setdefault(group, {}), dict):
                raise ConnectorError(f"{setting} cannot be set, since {group} holds no settings.", "Correct its name.")
        sensitive = {name for name, one in declared.items() if one.get("sensitive")}
        config[last] = _with_secrets(path, value, sensitive | {setting} if is_secret else sensitive)
        if setting == "connection_string":  # it names the namespace itself
            config.pop("namespace", None)

    def resolved(self, root: str) -> dict[str, Any]:
        """Return the settings as the tap gets them."""
        return dict(map_strings(self.config, lambda text: text.replace(PROJECT_ROOT, root)))

    def split(self, extractor: str, definition: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the config for `meltano.yml`, and the variables for `.env`."""
        declared = {one["name"] for one in definition["settings"]}
        variables: dict[str, str] = {}

        def public(path: tuple[str, ...], value: Any) -> Any:
            if isinstance(value, Secret):
                # Meltano reads the variable of a declared setting by itself.
                is_declared = ".".join(path) in declared
                name = variable_name(f"{extractor} {' '.join(path) if is_declared else f'secret {path[-1]}'}")
                name += f"_{len(variables) + 1}" * (name in variables)
                variables[name] = str(value)
                return _REMOVED if is_declared else placeholder(name)
            if isinstance(value, dict):
                items = ((key, public((*path, key), item)) for key, item in value.items())
                return {key: item for key, item in items if item is not _REMOVED}
            return list(map(partial(public, ("", *path)), value)) if isinstance(value, list) else value

        return for_meltano(public((), self.config)), variables


def variables_of(extractor: str, definition: dict[str, Any]) -> Iterator[str]:
    """The variables from which Meltano takes the extractor's settings."""
    return (variable_name(f"{extractor} {setting['name']}") for setting in definition["settings"])


def secret_unless_reference(value: str) -> str:
    """A Key Vault reference is no secret, so it stays in `meltano.yml`."""
    if re.search(r"[\0\r]", value):
        raise ConnectorError("A secret has a NUL or a carriage return, which .env cannot hold.", "Remove it.")
    return value if not value or is_reference(value) else Secret(value)


def _with_secrets(path: list[str], value: Any, sensitive: Container[str]) -> Any:
    """Mark the secrets in a value. In what a request sends, only their names tell."""
    if isinstance(value, dict):
        return {key: _with_secrets([*path, key], item, sensitive) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_secrets(path, item, sensitive) for item in value]
    is_sent = not {"params", "body"}.isdisjoint(path)
    is_declared = any(".".join(path[: at + 1]) in sensitive for at in range(len(path)))
    is_secret = is_declared or "headers" in path or (is_sent and may_be_secret(path[-1], str(value)))
    return secret_unless_reference(str(value)) if is_secret else value
