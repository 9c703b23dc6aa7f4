"""Reads the pagination rules of a Fabric or Data Factory Copy activity, as they are pasted."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lakehouse_kit import ConnectorError, excerpt, rejoin_dotted
from lakehouse_kit.jsonpath import ABSENT
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Location, Response
from tap_rest_paginated.response.selectors import check_selector, select

_TARGET = re.compile(r"""(AbsoluteUrl|QueryParameters|Headers)(?:\.(.+)|\[['"](.+)['"]\])?""", re.IGNORECASE)
_RANGE = re.compile(r"RANGE:\s*(-?\d{1,18})\s*:\s*(-?\d{1,18})?\s*:\s*(-?\d{1,18})", re.IGNORECASE)
_EXPRESSION = re.compile(r"^@[A-Za-z]\w*\(|@\{")
_LOCATIONS: dict[str, Location | None] = {"absoluteurl": None, "queryparameters": "query", "headers": "header"}
_KEYS = "AbsoluteUrl, QueryParameters.x, Headers.x, EndCondition:x, MaxRequestNumber or SupportRFC5988"


@dataclass(frozen=True)
class Selector:
    """A value from each response goes into the next request. With no location it is the whole URL."""

    location: Location | None
    name: str
    source: str


@dataclass(frozen=True)
class Range:
    text: str
    location: Location | None
    variable: str
    start: int
    end: int | None
    step: int

    def holds(self, value: int) -> bool:
        return self.end is None or (value <= self.end if self.step > 0 else value >= self.end)


@dataclass(frozen=True)
class EndCondition:
    source: str
    test: str  # empty, nonexist, exist or const
    constant: str = ""

    def is_met(self, response: Response) -> bool:
        value = select(self.source, response, ABSENT)
        if self.test == "empty":
            return value is None or value in ([], {}, "")
        if self.test == "const":
            text = "null" if value is None else urls.text(value)
            return text == (self.constant.lower() if text in ("true", "false", "null") else self.constant)
        return (value is ABSENT or value is None) == (self.test == "nonexist")


@dataclass
class Rules:
    selectors: list[Selector] = field(default_factory=list)
    range: Range | None = None
    ends: list[EndCondition] = field(default_factory=list)
    max_requests: int | None = None
    follows_link: bool | None = None


def refuse_expression(value: Any, where: str) -> None:
    """Only a pipeline can work one out. Sent as it is, it would ask for something else."""
    if isinstance(value, dict) and value.get("type") == "Expression":
        value = value.get("value")
    elif not (isinstance(value, str) and _EXPRESSION.search(value.strip())):
        return
    raise ConnectorError(f"{where} holds the pipeline expression {excerpt(str(value), 80)}.", "Put its value there.")


def parse_rules(pasted: Mapping[str, Any]) -> Rules:
    rules = Rules()
    for key, value in rejoin_dotted(dict(pasted), lambda inner: inner.get("type") == "Expression").items():
        where = f"pagination_rules {key!r}"
        refuse_expression(key, "pagination_rules")
        refuse_expression(value, where)
        try:
            _add(rules, key.strip(), "" if value is None else urls.text(value).strip())
        except ConnectorError as error:
            raise ConnectorError(f"{where}: {error}") from None
    if rules.range and rules.selectors:
        raise ConnectorError(
            "pagination_rules has a range and a selector, which Fabric does not document.", "Keep one."
        )
    return rules


def _add(rules: Rules, key: str, value: str) -> None:
    name, _, source = key.partition(":")
    if key.lower() == "maxrequestnumber":
        if value and not (value.isascii() and value.isdigit() and int(value)):
            raise ConnectorError(f"{value!r} is no count.", "Give a whole number from 1, or leave it blank.")
        rules.max_requests = int(value) if value else None
    elif key.lower() == "supportrfc5988":
        if value.lower() not in ("true", "false", ""):
            raise ConnectorError(f"{value!r} is not known.", "Give true or false.")
        rules.follows_link = value.lower() == "true" if value else None
    elif name.strip().lower() == "endcondition" and source:
        test, colon, constant = value.partition(":")
        if test.lower() + colon not in ("empty", "nonexist", "exist", "const:"):
            raise ConnectorError(f"{value!r} is not known.", "Give Empty, NonExist, Exist or Const:value.")
        check_selector(source)
        rules.ends.append(EndCondition(source, test.lower(), constant.strip()))
    elif target := _TARGET.fullmatch(key):
        _add_target(rules, _LOCATIONS[target[1].lower()], target[2] or target[3] or "", value)
    else:
        raise ConnectorError("Fabric documents no such rule.", f"Use {_KEYS}.")


def _add_target(rules: Rules, location: Location | None, name: str, value: str) -> None:
    if value.upper().startswith("RANGE"):
        bounds = _RANGE.fullmatch(value)
        if not bounds or not int(bounds[3]) or not name:
            raise ConnectorError(f"{value!r} is no range for a variable.", "Write AbsoluteUrl.{offset}: RANGE:0::500.")
        if rules.range:
            raise ConnectorError("Fabric does not document several ranges at once.", "Keep one.")
        end = int(bounds[2]) if bounds[2] else None
        rules.range = Range(value, location, name.strip("{}"), int(bounds[1]), end, int(bounds[3]))
        if not rules.range.holds(rules.range.start):
            raise ConnectorError(f"{value} ends before it starts.", "Correct it.")
    elif "{" in name or bool(name) != bool(location):
        raise ConnectorError(
            "Fabric documents no such rule. A {variable} takes a range; AbsoluteUrl, QueryParameters.x and "
            "Headers.x take a JSONPath or Headers.name."
        )
    else:
        check_selector(value)
        rules.selectors.append(Selector(location, name, value))
