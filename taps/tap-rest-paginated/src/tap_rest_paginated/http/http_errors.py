"""Classifies a failed request as worth a retry or not, and reads how long a rate limit asks us to wait."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http.client import responses as reasons

from lakehouse_kit import ConnectorError, ErrorKind, assume_utc
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Call, Response

TRANSIENT = {408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524}
_SMALLER_PAGES = "Ask for smaller pages, or raise max_response_mb."
_REMEDIES = {
    401: "Check auth.",
    403: "Check auth, and that its user may read this.",
    404: "Check base_url and the stream's path.",
    405: "Check the stream's method.",
    407: "Check the user and password in proxy_url, or in the environment's proxy.",
}


class HttpError(ConnectorError):
    """A call returned no data. `response` is what came instead, if anything did."""

    def __init__(self, cause: str, remedy: str = "", response: Response | None = None) -> None:
        super().__init__(cause, remedy)
        self.response, self.status = response, response.status if response else 0


class TransientError(HttpError):
    """A retry may succeed."""

    kind = ErrorKind.SOURCE_UNAVAILABLE


class DeadlineError(HttpError):
    """The response was still arriving at its deadline. It is never retried, since each try could take as long."""

    kind = ErrorKind.SOURCE_UNAVAILABLE


class RefusedError(HttpError):
    """The API returned an error status that a retry would not change."""

    def __init__(self, cause: str, remedy: str, response: Response) -> None:
        super().__init__(cause, remedy, response)
        self.kind = kind_of_status(response.status)


class NotSavedError(ConnectorError):
    """The run that is being replayed never made this request."""

    kind = ErrorKind.CONFIGURATION


def kind_of_status(status: int) -> ErrorKind | None:
    if status in (401, 403, 407):
        return ErrorKind.ACCESS_DENIED
    if status >= 500:
        return ErrorKind.SOURCE_UNAVAILABLE
    # A 409, a 410 or a 423 may come from a passing state, such as a cursor that has expired.
    return ErrorKind.CONFIGURATION if status in (400, 404, 405, 406, 415, 422) else None


def status_error(response: Response, base_url: str) -> HttpError:
    status = response.status
    cause = f"{response.call} answered {status} {reasons.get(status, '')}".rstrip() + f": {response.quote}"
    if status in TRANSIENT or is_rate_limit(response):
        return TransientError(cause, response=response)
    remedy = _REMEDIES.get(status, "Check the stream's path, params and pagination.")
    if not urls.may_see_credentials(response.url, base_url):
        remedy = f"{urls.shown(response.url)} is on another origin, so it got no credentials. Check base_url."
    return RefusedError(f"{cause}.", remedy, response)


def check_size(call: Call, size: int, max_mb: int, remedy: str = _SMALLER_PAGES) -> None:
    if size > max_mb << 20:
        raise ConnectorError(f"{call} answered with more than {max_mb} MB.", remedy, kind=ErrorKind.CONFIGURATION)


def is_rate_limit(response: Response) -> bool:
    return response.status == 429 or (response.status == 403 and retry_after(response) is not None)


def retry_after(response: Response) -> float | None:
    """Return the seconds to wait before the next request, from Retry-After or from a rate limit that is used up."""
    value = response.headers.get("Retry-After", "") if response.status >= 400 else ""
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        return max(0.0, assume_utc(parsedate_to_datetime(value)).timestamp() - time.time())
    for prefix in ("X-RateLimit-", "RateLimit-", "X-Rate-Limit-"):
        with suppress(ValueError):
            if response.headers.get(prefix + "Remaining") == "0":
                reset = float(response.headers.get(prefix + "Reset", ""))  # seconds from now, or Unix time in s or ms
                return max(0.0, reset if reset < 1e9 else reset / (1 if reset < 1e11 else 1000) - time.time())
    return None
