"""A Singer tap that reads every page of a JSON API, or fails. Other packages build on the names listed here."""

from typing import TYPE_CHECKING, Any

from tap_rest_paginated.auth.authenticators import Authenticator, Credentials, SignIn
from tap_rest_paginated.http.calls import Call, Response
from tap_rest_paginated.pagination.paginators import Paginator, Request
from tap_rest_paginated.response.pages import Page

if TYPE_CHECKING:
    from tap_rest_paginated.declarative import declarative_tap

__all__ = [
    "Authenticator",
    "Call",
    "Credentials",
    "Page",
    "Paginator",
    "Request",
    "Response",
    "SignIn",
    "declarative_tap",
]


def __getattr__(name: str) -> Any:
    # The tap loads the plugins, which import this module, so it loads on first use.
    if name != "declarative_tap":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tap_rest_paginated.declarative import declarative_tap

    return declarative_tap
