"""Reads the pagination rules of a Fabric or Data Factory Copy activity, as they are pasted."""

import re
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from lakehouse_kit import ConnectorError, excerpt, rejoin_dotted
from lakehouse_kit.jsonpath import ABSENT
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Location, Response
from tap_rest_paginated.response.pages import check_selector, select

_TARGET = re.compile(r"""(AbsoluteUrl|QueryParameters|Headers)(?:\.(.+)|\[['"](.+)['"]\])?""", re.IGNORECASE)
_RANGE = re.compile(r"RANGE:\s*(-?\d{1,18})\s*:\s*(-?\d{1,18})?\s*:\s*(-?\d{1,18})", re.IGNORECASE)
_EXPRESSION = re.compile(r"^@[A-Za-z]\w*\(|@\{")
_LOCATIONS: dict[str, Location | None] = {"absoluteurl": None, "queryparameters": "query", "headers": "header"}
_KEYS = "AbsoluteUrl, QueryParameters.x, Headers.x, EndCondition:x, MaxRequestNumber or SupportRFC5988"


class Selector(Struct, frozen=True):
    """A value from each response goes into the next request. With no location it is the whole URL."""

    location: Location | None
    name: str
    source: str


class Range(Struct, frozen=True):
    text: str
    location: Location | None
    variable: str
    start: int
    end: int | None
    step: int

    @property
    def placeholder(self) -> str:
        return f"{{{self.variable}}}"

    def holds(self, value: int) -> bool:
        return self.end is None or (value <= self.end if self.step > 0 else value >= self.end)


class EndCondition(Struct, frozen=True):
    source: str
    test: str  # empty, nonexist, exist or const
    constant: str = ""

    @property
    def is_deliberate(self) -> bool:
        """Whether only a real end can meet it. A wrong path is empty or absent too."""
        return self.test in ("const", "exist")

    def is_met(self, response: Response) -> bool:
        value = select(self.source, response, ABSENT)
        if self.test == "empty":
            return value is None or value in ([], {}, "")
        if self.test == "const":
            text = "null" if value is None else urls.text(value)
            return text == (self.constant.lower() if text in ("true", "false", "null") else self.constant)
        return (value is ABSENT or value is None) == (self.test == "nonexist")


class Rules(Struct, frozen=True):
    selectors: tuple[Selector, ...] = ()
    range: Range | None = None
    ends: tuple[EndCondition, ...] = ()
    max_requests: int | None = None
    follows_link: bool | None = None


def refuse_expression(value: Any, where: str) -> None:
    """Only a pipeline can evaluate an expression. Sent as text, it would ask the API for something else."""
    if isinstance(value, dict) and value.get("type") == "Expression":
        value = value.get("value")
    elif not (isinstance(value, str) and _EXPRESSION.search(value.strip())):
        return
    raise ConnectorError(f"{where} holds the pipeline expression {excerpt(str(value), 80)}.", "Put its value there.")


def parse_rules(pasted: dict[str, Any] | None) -> Rules:
    rules = Rules()
    for key, value in rejoin_dotted(pasted or {}, lambda inner: inner.get("type") == "Expression").items():
        where = f"pagination_rules {key!r}"
        refuse_expression(key, "pagination_rules")
        refuse_expression(value, where)
        try:
            rules = _with_rule(rules, key.strip(), "" if value is None else urls.text(value).strip())
        except ConnectorError as error:
            raise ConnectorError(f"{where}: {error.cause}", error.remedy) from None
    if rules.range and rules.selectors:
        raise ConnectorError("pagination_rules has a range and a selector. Fabric documents no such mix.", "Keep one.")
    return rules


def _with_rule(rules: Rules, key: str, value: str) -> Rules:
    name, _, source = key.partition(":")
    if key.lower() == "maxrequestnumber":
        if value and not (value.isascii() and value.isdigit() and int(value)):
            raise ConnectorError(f"{value!r} is no count.", "Give a whole number from 1, or leave it blank.")
        return replace(rules, max_requests=int(value) if value else None)
    if key.lower() == "supportrfc5988":
        if value.lower() not in ("true", "false", ""):
            raise ConnectorError(f"{value!r} is not known.", "Give true or false.")
        return replace(rules, follows_link=value.lower() == "true" if value else None)
    if name.strip().lower() == "endcondition" and source:
        test, colon, constant = value.partition(":")
        if test.lower() + colon not in ("empty", "nonexist", "exist", "const:"):
            raise ConnectorError(f"{value!r} is not known.", "Give Empty, NonExist, Exist or Const:value.")
        check_selector(source)
        return replace(rules, ends=(*rules.ends, EndCondition(source, test.lower(), constant.strip())))
    if target := _TARGET.fullmatch(key):
        return _with_target(rules, _LOCATIONS[target[1].lower()], target[2] or target[3] or "", value)
    raise ConnectorError("Fabric documents no such rule.", f"Use {_KEYS}.")


def _with_target(rules: Rules, location: Location | None, name: str, value: str) -> Rules:
    if value.upper().startswith("RANGE"):
        bounds = _RANGE.fullmatch(value)
        if not bounds or not int(bounds[3]) or not name:
            raise ConnectorError(f"{value!r} is no range for a variable.", "Write AbsoluteUrl.{offset}: RANGE:0::500.")
        if rules.range:
            raise ConnectorError("Fabric does not document several ranges at once.", "Keep one.")
        end = int(bounds[2]) if bounds[2] else None
        rule = Range(value, location, name.strip("{}"), int(bounds[1]), end, int(bounds[3]))
        if not rule.holds(rule.start):
            raise ConnectorError(f"{value} ends before it starts.", "Correct it.")
        return replace(rules, range=rule)
    if "{" in name or bool(name) != bool(location):
        raise ConnectorError(
            "Fabric documents no such rule.",
            "A {variable} takes a range; AbsoluteUrl, QueryParameters.x and Headers.x take a JSONPath or Headers.name.",
        )
    check_selector(value)
    return replace(rules, selectors=(*rules.selectors, Selector(location, name, value)))
