"""Selectors name one value of a response: a header as `Headers.name`, or a JSONPath in the body."""

import re
from typing import Any

from lakehouse_kit.jsonpath import finder
from tap_rest_paginated.http.calls import Response

_HEADER = re.compile(r"""headers(?:\.([\w.-]+)|\[['"]([\w.-]+)['"]\])""", re.IGNORECASE)


def check_selector(selector: str) -> None:
    if not _HEADER.fullmatch(selector.strip()):
        finder(selector)


def select(selector: str, response: Response, default: Any = None) -> Any:
    """Return the header, or the last match of the JSONPath."""
    if header := _HEADER.fullmatch(selector.strip()):
        return response.headers.get(header[1] or header[2], default)
    return next(reversed(finder(selector)(response.body)), default)
