"""Evaluates the pipeline expressions that need no run: parameters' defaults, and text joined from them."""

import re
from typing import Any

from msgspec import Struct

_TERM = r"'(?:[^']|'')*'|formatDateTime\(utcNow\(\), *'yyyy-MM-dd'\)|\w+\(\)(?:\.\w+)*"
_MAX_TEXT = 1 << 20


class UnsupportedError(Exception):
    """An activity cannot be imported. The message says why, and quotes no value."""


class Scope(Struct, frozen=True):
    """Evaluates the expressions at one point of a pipeline."""

    #: What `pipeline()`, `dataset()`, `linkedService()` and `item()` give. A value may be a function that gives it.
    roots: dict[str, Any]
    #: Expressions, in lower case, for which the target has a placeholder.
    placeholders: dict[str, str] = {}

    def value(self, given: Any, where: str) -> Any:
        if isinstance(given, dict) and given.get("type") == "Expression":
            given = given.get("value")
        if isinstance(given, dict):
            if given.get("type") in ("SecureString", "AzureKeyVaultSecret"):
                raise UnsupportedError(f"its {where} is a secret")
            return {name: self.value(item, where) for name, item in given.items()}
        if isinstance(given, list):
            return [self.value(item, where) for item in given]
        if not isinstance(given, str):
            return given
        if re.match(r"\s*@[A-Za-z]\w*\(", given):
            return self._evaluate(given.strip()[1:], where)
        return re.sub(r"@\{([^{}]*)\}", lambda found: _text(self._evaluate(found[1].strip(), where)), given)

    def text(self, given: Any, where: str) -> str:
        text = _text(self.value(given, where))
        if len(text) > _MAX_TEXT:
            raise UnsupportedError(f"its {where} is longer than {_MAX_TEXT >> 20} MB")
        return text

    def _evaluate(self, expression: str, where: str) -> Any:
        if placeholder := self.placeholders.get(expression.lower().replace(" ", "")):
            return placeholder
        if re.fullmatch(rf"concat\(\s*(?:{_TERM})(?:\s*,\s*(?:{_TERM}))*\s*\)", expression, re.IGNORECASE):
            terms = re.findall(_TERM, expression[len("concat") :], re.IGNORECASE)
            return "".join(_text(self._evaluate(term, where)) for term in terms)
        if re.fullmatch(r"'(?:[^']|'')*'", expression):
            return expression[1:-1].replace("''", "'")
        value: Any = self.roots
        for name in expression.replace("()", "", 1).split("."):
            value = value.get(name) if isinstance(value, dict) else None
            value = value() if callable(value) else value
        if value is None:
            raise UnsupportedError(f"its {where} is an expression that only a pipeline run can work out")
        return value


def _text(value: Any) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
