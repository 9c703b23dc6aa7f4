"""Recognises the paging parameters of a request."""

from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.response.conventions import PAGE_SIZES, POSITIONS, count_in, plain


def size_param(call: Call, rows: int) -> str | None:
    """The parameter that asks for just this many rows."""
    return next((name for name, value in call.values() if str(value) == str(rows) and plain(name) in PAGE_SIZES), None)


def steps_by_position(before: Call, after: Call) -> bool:
    """Whether an offset or a page number is among what differs between two requests."""
    earlier = dict(before.values())
    changed = (name for name, value in after.values() if value != earlier.get(name) and count_in(value) is not None)
    return any(plain(name) in POSITIONS for name in changed)


def adds_token(first: Call, later: Call) -> bool:
    """Whether a later request has text of the API's own, such as a signature, which may be good for only one use."""
    earlier = dict(first.values())
    return any(isinstance(one, str) and one != earlier.get(name) and not one.isdigit() for name, one in later.values())
