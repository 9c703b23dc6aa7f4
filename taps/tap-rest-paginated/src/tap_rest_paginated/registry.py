"""Lists every paginator and authenticator: ours, and those that other packages add by entry point."""

import functools
import logging
import operator
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

import msgspec

from tap_rest_paginated.auth.authenticators import ApiKey, Basic, Bearer
from tap_rest_paginated.auth.entra import ENTRA_AUTHENTICATORS
from tap_rest_paginated.auth.oauth import ClientCredentials, RefreshToken
from tap_rest_paginated.http.signing import Authenticator
from tap_rest_paginated.pagination.paginators import PAGINATORS, Paginator

AUTHENTICATORS = (Bearer, Basic, ApiKey, ClientCredentials, RefreshToken, *ENTRA_AUTHENTICATORS)

_installed = functools.cache(entry_points)


def _union(group: str, base: type[msgspec.Struct], ours: tuple[type[msgspec.Struct], ...]) -> Any:
    """Return the union of our classes and the plugins'. A broken plugin must not stop the runs that do not use it."""
    classes = {member.__struct_config__.tag: member for member in ours}
    for entry in _installed().select(group=group):
        try:
            member = entry.load()
            if not issubclass(member, base) or member.__struct_config__.tag != entry.name or entry.name in classes:
                raise TypeError(f"it must be a subclass of {base.__name__} with the new tag {entry.name!r}")
            classes[entry.name] = member
        except Exception as error:
            logging.getLogger("tap-rest-paginated").warning("Left out %s of %s: %s.", entry.value, group, error)
    return functools.reduce(operator.or_, classes.values())


if TYPE_CHECKING:
    Pagination = Paginator
    Auth = Authenticator
else:
    Pagination = _union("lakehouse.paginators", Paginator, PAGINATORS)
    Auth = _union("lakehouse.authenticators", Authenticator, AUTHENTICATORS)
