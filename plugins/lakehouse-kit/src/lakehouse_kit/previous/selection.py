"""Leaves out the fields that the catalog deselects."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Self

from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.protocol.messages import Record

Mask = Mapping[tuple[str, ...], bool]


def _meltano_rules(*, negated: bool) -> list[tuple[str, str | None]]:
    """The stream and field patterns of Meltano's `select`."""
    rules = json.loads(os.environ.get("MELTANO_EXTRACT__SELECT", "[]"))
    chosen = (rule.removeprefix("!") for rule in rules if rule.startswith("!") == negated)
    parts = (re.split(r"(?<!\\)\.", rule, maxsplit=1) for rule in chosen)
    return [(stream.replace("\\.", "."), fields[0] if fields else None) for stream, *fields in parts]


def meltano_streams() -> list[str]:
    """The stream names and patterns that `select` asks for."""
    return list(dict.fromkeys(stream for stream, _ in _meltano_rules(negated=False)))


def meltano_exclusions(stream: str) -> list[str]:
    """The field patterns that `select` excludes. Meltano applies them only to fields that discovery saw."""
    return [fields for streams, fields in _meltano_rules(negated=True) if fields and fnmatchcase(stream, streams)]


def selected_fields(stream: str, mask: Mask, names: Sequence[str]) -> set[str]:
    """The catalog decides the fields that it lists, and Meltano's patterns, if any, the others."""
    listed = {crumb[1]: chosen for crumb, chosen in mask.items() if len(crumb) == 2}
    new = [name for name in names if name not in listed]
    if any(not chosen and name not in names for name, chosen in listed.items()):
        new = []  # one of them may be a deselected field under another name
    asked = [fields or "*" for streams, fields in _meltano_rules(negated=False) if fnmatchcase(stream, streams)]
    new = [name for name in new if any(fnmatchcase(name, pattern) for pattern in asked or ["*"])]
    return {name for name in names if listed.get(name)} | set(without(dict.fromkeys(new), meltano_exclusions(stream)))


def unmatched(hidden: Iterable[str], names: Sequence[str]) -> list[str]:
    """The names that the user hides, and that no field has. One that differs only by case is surely a slip."""
    folded = {name.casefold(): name for name in names}
    absent = [name for name in hidden if name not in names and not set(name) & set("*?[.")]
    for name in absent:
        if meant := folded.get(name.casefold()):
            raise ConnectorError(
                f"select or stream_maps hides {name!r}, but the field is {meant!r}.", "Match its case."
            )
    return absent


def unused_exclusions(streams: Sequence[str]) -> list[str]:
    rules = _meltano_rules(negated=True)
    return [
        f"!{one}.{fields}" for one, fields in rules if fields and not any(fnmatchcase(name, one) for name in streams)
    ]


def without(record: Record, patterns: list[str], kept: Sequence[str] = (), prefix: str = "") -> Record:
    """`record` less the fields, at any depth, whose dotted path matches a pattern."""
    return {
        name: without(value, patterns, (), f"{prefix}{name}.") if isinstance(value, dict) else value
        for name, value in record.items()
        if name in kept or not any(fnmatchcase(prefix + name, pattern) for pattern in patterns)
    }


@dataclass(frozen=True)
class Selection:
    """The choice of fields at one level of a record."""

    kept: frozenset[str] | None = None  # None keeps every field, known to the catalog or not
    known: frozenset[str] = frozenset()
    inner: dict[str, Self] = field(default_factory=dict)

    @classmethod
    def from_mask(cls, mask: Mask, at: tuple[str, ...] = ()) -> Self:
        below = {crumb: chosen for crumb, chosen in mask.items() if crumb[: len(at)] == at and crumb != at}
        if all(below.values()):
            return cls()
        here = {crumb[-1]: chosen for crumb, chosen in below.items() if len(crumb) == len(at) + 2}
        kept = frozenset(name for name, chosen in here.items() if chosen)
        inner = {name: cls.from_mask(below, (*at, "properties", name)) for name in kept}
        # Whoever deselects one field had no chance to deselect a new one, so those are withheld too.
        return cls(
            None if len(kept) == len(here) else kept,
            frozenset(here),
            {name: choice for name, choice in inner.items() if choice.narrows},
        )

    def keeping(self, names: Sequence[str]) -> Self:
        return self if self.kept is None else replace(self, kept=self.kept.union(names), known=self.known.union(names))

    @property
    def narrows(self) -> bool:
        return self.kept is not None or bool(self.inner)

    def unknown(self, records: list[Record]) -> set[str]:
        """The fields that are withheld only because the catalog does not list them."""
        return set() if self.kept is None else set[str]().union(*records) - self.known

    def apply(self, record: Record) -> Record:
        return {
            name: self.inner[name].apply(value) if name in self.inner and isinstance(value, dict) else value
            for name, value in record.items()
            if self.kept is None or name in self.kept
        }

    def apply_to_schema(self, schema: JsonSchema) -> JsonSchema:
        properties = {
            name: self.inner[name].apply_to_schema(value) if name in self.inner else value
            for name, value in schema.get("properties", {}).items()
            if self.kept is None or name in self.kept
        }
        narrowed = schema | {"properties": properties}
        if "required" in schema:
            narrowed["required"] = [name for name in schema["required"] if name in properties]
        return narrowed
