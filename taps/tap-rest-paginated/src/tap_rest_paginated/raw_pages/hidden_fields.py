"""Refuses raw pages for a stream whose fields the user keeps out of the table, since the pages would hold them."""

import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from lakehouse_kit import ConnectorError, json_encoder
from lakehouse_kit.fields.stream_maps import REMOVING
from lakehouse_kit.previous.selection import meltano_exclusions

if TYPE_CHECKING:
    from lakehouse_kit.previous.stream import LakehouseStream


class HiddenFields:
    def __init__(self, stream: "LakehouseStream", mapped_columns: Collection[str]) -> None:
        """Raise if the settings alone show that a field is hidden."""
        self._stream = stream.name
        #: A stream map that sets one of these masks it if the API sends it, and otherwise only adds a column.
        self._assigned = {
            name: re.compile(re.escape(json_encoder.encode(name)) + rb"\s*:")
            for rule in stream.map_rules
            for name, expression in rule.items()
            if not name.startswith("__") and expression not in (*REMOVING, name, "self")
        }
        for what in _left_out(stream):
            self._refuse(what)
        separator = stream.tap.settings.flattening_separator or "__"
        for name in self._assigned:
            is_nested = stream.tap.settings.flattening_enabled and separator in name
            if name in mapped_columns or is_nested or not name.isascii():  # the body may spell these another way
                self._refuse(f"the field {name!r}, which stream_maps masks")

    def check(self, utf8: bytes) -> None:
        """Raise before a body with a masked field is kept."""
        for name, member in self._assigned.items():
            if member.search(utf8):
                self._refuse(f"the field {name!r}, which stream_maps masks")

    def _refuse(self, what: str) -> NoReturn:
        raise ConnectorError(
            f"its raw pages would hold {what}.",
            "Remove raw_uri, or set allow_unmasked_raw_pages: true if all who can read that folder may see it.",
            stream=self._stream,
        )


def _left_out(stream: "LakehouseStream") -> Iterator[str]:
    if not stream.is_sending:
        yield "all its fields, though it is not selected and is read only for its children"
    for breadcrumb, is_selected in stream.mask.items():
        if breadcrumb and not is_selected:
            yield f"the field {'.'.join(breadcrumb[1::2])!r}, which is deselected"
    for pattern in meltano_exclusions(stream.name):
        yield f"the field {pattern!r}, which is deselected"
    for rule in stream.map_rules:
        yield from (f"{what}, which stream_maps removes" for what in _removed(rule))


def _removed(rule: dict[str, Any]) -> Iterator[str]:
    if rule == {"__filter__": "False"}:  # what `map_rules` makes of a null map
        yield "the whole stream"
    for name, expression in rule.items():
        is_renamed = name in rule.values()
        if expression in REMOVING and name == "__else__":
            yield "the other fields"
        elif expression in REMOVING and not (name.startswith("__") or is_renamed):
            yield f"the field {name!r}"
