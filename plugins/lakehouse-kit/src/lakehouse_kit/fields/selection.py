"""Decides whether a field is selected, from the catalog and from Meltano's `select`."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache

from lakehouse_kit.config.meltano import SelectRules
from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.protocol.messages import Record

FieldPath = tuple[str, ...]


@dataclass(frozen=True)
class Selection:
    """The selection at one level of a record: its top, or the object at `path`."""

    catalog: Mapping[FieldPath, bool]  # each field that the catalog lists, and whether it is selected
    rules: SelectRules
    #: An inferred catalog is only a sample, so there an exclusion in `select` also overrules the catalog.
    infers_schema: bool = False
    required: Collection[str] = ()
    source_fields: Collection[str] | None = None  # all that the source has now, if the stream knows
    path: FieldPath = ()

    def is_deselected(self, name: str) -> bool:
        """Whether the user has chosen to leave this field out."""
        if name in self.required:
            return False
        is_excluded = any(fnmatchcase(".".join((*self.path, name)), pattern) for pattern in self.rules.excluded)
        if name in self._listed:
            return not self._listed[name] or (is_excluded and self.infers_schema)
        return is_excluded or not any(fnmatchcase(name, pattern) for pattern in self.rules.included)

    def is_withheld(self, name: str) -> bool:
        """Whether it is a new field that may be a deselected one under another name."""
        is_decided = name in self._listed or name in self.required or self.is_deselected(name)
        return self._may_have_renames and not is_decided

    @cached_property
    def keeps(self) -> Callable[[str], bool]:
        return lru_cache(4096)(lambda name: not (self.is_deselected(name) or self.is_withheld(name)))

    @cached_property
    def inside(self) -> Callable[[str], "Selection"]:
        """The selection within one of this level's objects."""
        inner = replace(self, rules=SelectRules(excluded=self.rules.excluded), required=(), source_fields=None)
        return lru_cache(4096)(lambda name: replace(inner, path=(*self.path, name)))

    @cached_property
    def keeps_all(self) -> bool:
        """Whether nothing at this level or below it can be left out."""
        prefix = "".join(f"{name}." for name in self.path)
        return (
            "*" in self.rules.included
            and all(selected for path, selected in self.catalog.items() if path[: len(self.path)] == self.path)
            and not any(_may_match_below(pattern, prefix) for pattern in self.rules.excluded)
        )

    def apply(self, record: Record) -> Record:
        if self.keeps_all:
            return record
        keeps, inside = self.keeps, self.inside
        return {
            name: inside(name).apply(value) if isinstance(value, dict) else value
            for name, value in record.items()
            if keeps(name)
        }

    def apply_to_schema(self, schema: JsonSchema) -> JsonSchema:
        properties = {
            name: self.inside(name).apply_to_schema(field) if _has_fields(field) else field
            for name, field in schema.get("properties", {}).items()
            if self.keeps(name)
        }
        narrowed = schema | {"properties": properties}
        if "required" in schema:
            narrowed["required"] = list(filter(self.keeps, schema["required"]))
        return narrowed

    @cached_property
    def _listed(self) -> dict[str, bool]:
        return {path[-1]: selected for path, selected in self.catalog.items() if path[:-1] == self.path}

    @cached_property
    def _may_have_renames(self) -> bool:
        """Whether a deselected field is not known to be in the source still."""
        return any(not selected and name not in (self.source_fields or ()) for name, selected in self._listed.items())


def withhold_renamed(
    selected: Collection[str], names: Mapping[str, str], withheld: Mapping[str, str]
) -> dict[str, str]:
    """For a source whose fields keep an id when they are renamed: a deselected field stays so under a new name.

    `names` has each field's name by its id, and `withheld` is the last run's result. Return the fields to leave
    out, by id, each with the name under which it was deselected.
    """
    deselected_as = {field: withheld.get(field, name) for field, name in names.items()}
    return {field: old for field, old in deselected_as.items() if names[field] not in selected or names[field] != old}


def _has_fields(schema: object) -> bool:
    return isinstance(schema, dict) and "properties" in schema


def _may_match_below(pattern: str, prefix: str) -> bool:
    literal = re.split(r"[*?[]", pattern)[0]
    return literal.startswith(prefix) or (literal != pattern and prefix.startswith(literal))
