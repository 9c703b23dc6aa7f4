"""Follows the columns that name a child row's parent through a stream map, which may rename or hash them."""

import ast
from collections.abc import Sequence

from msgspec import structs

from lakehouse_kit.config.settings import CommonSettings
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.fields.stream_maps import REMOVING, MappedStream, field_rules, map_stream
from lakehouse_kit.protocol.messages import Record


def map_parents(settings: CommonSettings, mapped: MappedStream, parents: Sequence[Record]) -> list[Record]:
    """The parents under the names, and with the values, that their children have after the stream map."""
    rule = dict(_expression_for(column, mapped) for column in parents[0])
    if all(name == expression for name, expression in rule.items()):
        return list(parents)
    stream_maps = {"parents": rule | {"__else__": None}}
    only_parents = structs.replace(settings, stream_maps=stream_maps, flattening_enabled=False)
    (stream,) = map_stream(only_parents, "parents", {"type": "object", "properties": {}}, [])
    return stream.apply(list(parents))


def _expression_for(column: str, mapped: MappedStream) -> tuple[str, str]:
    """The mapped field that still tells the parents apart by `column`, and its expression."""
    rule = mapped.rule
    if column not in rule and ("__else__" not in rule or column in mapped.keys):
        return column, column
    for name, expression in field_rules([rule]):
        spellings = {column, f"_[{column!r}]", f"record[{column!r}]", *(["self"] if name == column else [])}
        if expression not in REMOVING and _keeps_distinct(ast.parse(expression.strip(), mode="eval").body, spellings):
            return name, expression
    raise ConnectorError(
        f"stream_maps removes or changes {column!r}, which names a row's parent, so deleted children would stay in "
        "the table.",
        "Keep it, rename it, or hash it with md5 or sha256.",
        stream=mapped.name,
    )


def _keeps_distinct(node: ast.expr, spellings: set[str]) -> bool:
    """Whether it copies or hashes the column, with or without a salt. Any other expression may join two parents."""
    match node:
        case ast.Call(ast.Name("str" | "int" | "md5" | "sha256"), [argument]):
            return _keeps_distinct(argument, spellings)
        case ast.BinOp(left, ast.Add(), right):
            return any(
                _keeps_distinct(one, spellings) and _is_salt(other) for one, other in ((left, right), (right, left))
            )
    return ast.unparse(node) in spellings


def _is_salt(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) or ast.unparse(node).startswith("config[")
