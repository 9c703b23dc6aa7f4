"""Checks the JSON Schema keywords that a column's type does not already enforce, such as `enum` or `maxLength`."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any, Self

from lakehouse_kit import ConnectorError, JsonSchema, excerpt

_ROUNDING = Fraction(1, 10**9)
_BOUNDS = {"multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_KEYWORDS = _BOUNDS | {"enum", "const", "minLength", "maxLength", "pattern", "minItems", "maxItems"}
_KEYWORDS |= {"uniqueItems", "items", "prefixItems", "contains", "properties", "required", "patternProperties"}
_KEYWORDS |= {"additionalProperties", "minProperties", "maxProperties", "allOf", "not", "if", "$ref"}


class Rules:
    """Validates all values of one column at once, as an array."""

    def __init__(self, name: str, field: JsonSchema, root: JsonSchema) -> None:
        import jsonschema_rs  # few streams need it

        shared = {key: root[key] for key in ("definitions", "$defs", "properties") if key in root}
        column = _as_draft7({"items": field} | (shared if "$ref" in str(field) else {}))
        try:
            self._validator = jsonschema_rs.Draft7Validator(
                column, validate_formats=False, offline=True, keywords={"multipleOf": _MultipleOf}
            )
        except Exception as error:
            raise ConnectorError(
                f"the schema of column {name!r} cannot be used ({excerpt(str(error))}).",
                "Correct the tap, or set validate_records: false.",
            ) from None

    @classmethod
    def of(cls, name: str, field: Any, root: JsonSchema, *, is_decimal: bool) -> Self | None:
        field = _without_size(_as_draft7(field)) if is_decimal else field
        return cls(name, field, root) if _has_rules(field) else None

    def broken_by(self, values: list[Any]) -> Iterator[tuple[int, str]]:
        """The position of each value that breaks a rule, and which rule."""
        if not self._validator.is_valid(values):
            for error in self._validator.iter_errors(values):
                at, *inside = error.instance_path
                where = f" at {'.'.join(map(str, inside))}" if inside else ""
                yield int(at), f"breaks the schema's {error.schema_path[-1]}{where}"


class _MultipleOf:
    """Allows for rounding: taps compute in doubles, and use a tiny step only to say that a number is a decimal."""

    def __init__(self, schema: Any, step: Any, path: Any) -> None:
        self._step = Fraction(str(step))

    def validate(self, value: Any) -> None:
        if isinstance(value, bool) or not isinstance(value, int | float | Decimal) or not self._step:
            return
        if isinstance(value, int):
            number, tolerance = Fraction(value), _ROUNDING
        elif math.isfinite(value):
            number, tolerance = Fraction(float(value)), max(_ROUNDING, Fraction(4 * math.ulp(value)))
        else:
            return
        if abs(number - round(number / self._step) * self._step) > tolerance:
            raise ValueError("multipleOf")


def _without_size(field: JsonSchema) -> JsonSchema:
    """Leave out the step and the bounds that only give a decimal's size, since its column widens for other values.

    Taps write a size as "below 1000" or "up to 999.99", with the same bound below zero. Any other bound is a rule.
    """
    size = set() if "scale" in field else {"multipleOf"}
    for upper, lower, digits in (("exclusiveMaximum", "exclusiveMinimum", "10*"), ("maximum", "minimum", "9+")):
        limit = field.get(upper)
        if "precision" in field or not isinstance(limit, int | Decimal) or limit <= 0:
            continue
        if re.fullmatch(digits, "".join(map(str, Decimal(limit).as_tuple().digits))):
            size |= {upper, *(key for key in (lower, "minimum") if field.get(key) == Decimal(limit).copy_negate())}
    return {key: value for key, value in field.items() if key not in size}


def _has_rules(field: Any) -> bool:
    if not isinstance(field, dict):
        return False
    branches = [*field.get("anyOf", ()), *field.get("oneOf", ())]
    binding = (key for key, value in field.items() if value is not True and value != {})
    return not _KEYWORDS.isdisjoint(binding) or field.get("uniqueItems") is True or any(map(_has_rules, branches))


def _as_draft7(node: Any) -> Any:
    """Draft 4's `"exclusiveMaximum": true`, which older taps send, as Draft 7 writes it."""
    if isinstance(node, list):
        return [_as_draft7(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _as_draft7(value) for key, value in node.items()}
    for flag, bound in (("exclusiveMaximum", "maximum"), ("exclusiveMinimum", "minimum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)
    return node
