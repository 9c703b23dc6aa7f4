"""Finds the stream's own query parameters that a next link has dropped.

Without `state=all`, page 2 is a page of another list. Even a link with a cursor may need it, so the parameters are
always sent again, and left out only if the API shows that the link's own token stands for them.
"""

from functools import lru_cache
from urllib.parse import parse_qs, urlsplit

from lakehouse_kit import ConnectorError, redact
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.response.conventions import PAGE_SIZES, is_position, normalize

_SELF_CONTAINED = "page_info"  # Shopify documents that no filter may go with it


def dropped_params(first: Call, link: Call) -> dict[str, list[str]]:
    """Return the parameters that the link lacks, or of whose values it has only some."""
    linked = _query(link.url)
    dropped = {
        name: values
        for name, values in _query(first.url).items()
        if _lacks(linked.get(name, []), values) and not _is_first_position(name, values[0])
    }
    if not dropped or _SELF_CONTAINED in linked:
        return {}
    if urls.may_see_credentials(link.url, first.url):
        return dropped
    # Any parameter may be a key, so none goes to another origin.
    filters = [name for name in dropped if redact(str(dropped[name])) == str(dropped[name])]
    if filters and not has_token(first, link):
        raise ConnectorError(
            f"the next link leads to {urls.shown(link.url)} without {', '.join(filters)}, so it may list other "
            "records, and the tap sends no parameter to another origin.",
            "Set base_url to that origin, or use pagination type page or offset.",
        )
    return {}


def has_token(first: Call, link: Call) -> bool:
    """Whether the link has more than a position and a size, so that it may stand for the whole query."""
    given = {name for name, values in _query(first.url).items() if any(values)}
    added = ((name, values[0]) for name, values in _query(link.url).items() if values[0] and name not in given)
    return urlsplit(link.url).path.rstrip("/") != urlsplit(first.url).path.rstrip("/") or any(
        not is_position(name, value) and normalize(name) not in PAGE_SIZES for name, value in added
    )


def _lacks(linked: list[str], sent: list[str]) -> bool:
    """A parameter with no value, as in `?archived`, counts too. But a link that empties a value has dropped it."""
    return {value for value in linked if value or value in sent} < set(sent)


def _is_first_position(name: str, value: str) -> bool:
    """Whether the parameter says where paging starts. With an ambiguous name, as in `from=2020`, it may be a filter."""
    is_ambiguous = normalize(name) in ("from", "start", "p")
    return is_position(name, value) and not (is_ambiguous and int(value) > 1)


@lru_cache(4)  # the first URL is parsed again for each link
def _query(url: str) -> dict[str, list[str]]:
    return parse_qs(url.partition("?")[2].partition("#")[0], keep_blank_values=True)
