"""The rules for a stream's key that hold in every database."""

import re
from collections.abc import Sequence
from typing import Any

from lakehouse_kit.errors import ConnectorError, ErrorKind
from lakehouse_kit.sql.columns import ChosenColumns
from lakehouse_kit.sql.relation import BaseRelation
from lakehouse_kit.sql.stream import DatabaseStream

OTHER_KEY = "Name another key in primary_keys, under streams, or use FULL_TABLE."


def needs_check(stream: DatabaseStream, relation: BaseRelation[Any], chosen: ChosenColumns[Any]) -> bool:
    """Whether the key has to be unique and never null: rows are matched by it, or the user has declared it."""
    is_declared = stream.options.primary_keys or tuple(chosen.key) != relation.key
    return bool(chosen.key and (chosen.is_upserted or is_declared))


def bad_key_error(chosen: ChosenColumns[Any], *, has_null: bool) -> ConnectorError:
    fault = "a row has NULL in" if has_null else "several rows share one value of"
    otherwise = "use FULL_TABLE with no primary_keys" if chosen.is_upserted else "set it to [] to load with no key"
    return ConnectorError(
        f"{fault} its key {list(chosen.key)}, which therefore does not identify a row.",
        f"Name a key that is unique and never null in primary_keys, under streams, or {otherwise}.",
        kind=ErrorKind.DATA_REJECTED,
    )


def refuse_respelled_maps(stream: DatabaseStream, key: Sequence[str], column: str, kind: str, *calls: str) -> None:
    """Raise if a stream map computes the key from a column that has several spellings of one value.

    The target cannot tell that the hashes of `Ann` and `ann` are one key. `calls` are the methods that give all
    spellings one form, and `kind` describes the column.
    """
    equivalents = {"lower": "lower|upper", "rstrip": "r?strip"}
    for rule in stream.fields.map_rules:
        for field in rule.get("__key_properties__") or key:
            expression, own = rule.get(field), {column, "self" if field == column else column}
            if not isinstance(expression, str) or expression in own:
                continue
            is_normalized = all(re.search(rf"\.({equivalents[call]})\(\)", expression) for call in calls)
            if not is_normalized and any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", expression) for word in own):
                change = "case" if "lower" in calls else "trailing spaces"
                normalized = column + "".join(f".{call}()" for call in calls)
                raise ConnectorError(
                    f"stream_maps computes its key from the {kind} column {column!r}, so a change of {change} would "
                    "store one row twice.",
                    f"Compute it from {normalized}, and load once with FULL_TABLE.",
                    kind=ErrorKind.CONFIGURATION,
                )
