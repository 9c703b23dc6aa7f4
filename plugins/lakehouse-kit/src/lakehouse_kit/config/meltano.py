"""What Meltano tells a tap through the environment."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any

from lakehouse_kit.errors import ConnectorError


@dataclass(frozen=True)
class SelectRules:
    """The field patterns that Meltano's `select` has for one stream.

    Meltano applies them only to the fields that discovery saw, so the tap applies them to the others.
    """

    included: tuple[str, ...] = ("*",)
    excluded: tuple[str, ...] = ()

    @classmethod
    def of(cls, stream: str) -> "SelectRules":
        included, excluded = (
            [fields for streams, fields in _select(negated=negated) if fnmatchcase(stream, streams)]
            for negated in (False, True)
        )
        return cls(tuple(fields or "*" for fields in included) or ("*",), tuple(filter(None, excluded)))


def is_under_meltano() -> bool:
    return "MELTANO_PROJECT_ROOT" in os.environ


def extractor_name() -> str | None:
    """Meltano's name for the running tap. It is all that tells two accounts apart where their settings are unknown."""
    return os.environ.get("MELTANO_EXTRACTOR_NAME")


def meltano_streams() -> list[str]:
    """The stream names and patterns that `select` asks for."""
    return list(dict.fromkeys(stream for stream, _ in _select(negated=False)))


def schema_rules() -> dict[str, dict[str, Any]]:
    """Meltano's `schema`: the overrides by stream and then by field, either of which may be a pattern."""
    rules: dict[str, Any] = json.loads(os.environ.get("MELTANO_EXTRACT__SCHEMA", "{}"), parse_float=Decimal)
    for stream in (name for name, fields in rules.items() if not isinstance(fields, dict)):
        raise ConnectorError(f"schema has no fields under {stream!r}.", "Write it like {id: {type: integer}}.")
    return rules


def metadata_streams() -> list[str]:
    """The names and patterns of the streams in Meltano's `metadata`."""
    keys = json.loads(os.environ.get("MELTANO_EXTRACT__METADATA", "{}"))
    return [key.partition(".")[0] for key in keys if not key.startswith("!")]


def unused_exclusions(streams: Collection[str]) -> list[str]:
    """The rules of `select` that exclude fields of a stream which does not exist."""
    return [
        f"!{pattern}.{fields}"
        for pattern, fields in _select(negated=True)
        if fields and not any(fnmatchcase(name, pattern) for name in streams)
    ]


def _select(*, negated: bool) -> list[tuple[str, str]]:
    """Each rule as a stream pattern and a field pattern, which may be empty."""
    rules = json.loads(os.environ.get("MELTANO_EXTRACT__SELECT", "[]"))
    chosen = (rule.removeprefix("!") for rule in rules if rule.startswith("!") == negated)
    parts = (re.split(r"(?<!\\)\.", rule, maxsplit=1) for rule in chosen)
    return [(stream.replace("\\.", "."), "".join(fields)) for stream, *fields in parts]
