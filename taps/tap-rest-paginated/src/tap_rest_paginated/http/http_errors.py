"""What a response's status, headers and bytes mean: JSON, a fault that may pass, or a refusal."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http.client import responses as reasons

from lakehouse_kit import ConnectorError
from tap_rest_paginated.http import decoding, urls
from tap_rest_paginated.http.calls import Call, Download, Response
from tap_rest_paginated.http.decoding import InvalidBodyError, TruncatedError
from tap_rest_paginated.http.memory import MemoryBudget, Reservation

TRANSIENT = {408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524}
_REMEDIES = {
    401: "Check auth.",
    403: "Check auth, and that its user may read this.",
    404: "Check base_url and the stream's path.",
    405: "Check the stream's method.",
    407: "Check the user and password in proxy_url, or in the environment's proxy.",
}


class AnswerError(ConnectorError):
    """A call gave no JSON. `response` is what came instead, if anything did."""

    def __init__(self, message: str, response: Response | None = None) -> None:
        super().__init__(message)
        self.response = response


class TransientError(AnswerError):
    """Another try may go better."""


class DeadlineError(AnswerError):
    """The response was still coming when its time was up. It is never retried, since each try could take as long."""


class RefusedError(AnswerError):
    """The API answered with an error that a retry would not change."""

    def __init__(self, message: str, response: Response) -> None:
        super().__init__(message, response)
        self.status = response.status


class NotSavedError(ConnectorError):
    """The run that is being replayed never made this request."""


class Parser:
    """Loads and parses responses within the run's limits, whether they come from the API or from raw pages."""

    def __init__(self, base_url: str, max_response_mb: int, budget: MemoryBudget) -> None:
        self._base_url = base_url
        self._max_response_mb = max_response_mb
        self._budget = budget

    def parse(self, download: Download) -> Response:
        """The response with its content and body."""
        call = download.response.call
        check_size(call, download.size, self._max_response_mb)
        memory = Reservation(self._budget, call)
        memory.need_scratch(2 * download.size)
        memory.add(download.size)
        response = replace(download.response, content=download.read(), memory=memory)
        if not 200 <= response.status < 300:
            with suppress(InvalidBodyError):
                response = decoding.to_utf8(response)
            raise self._refusal(response)
        try:
            response = decoding.to_utf8(response)
            response = replace(response, body=[] if response.status == 204 else decoding.decode(response))
        except TruncatedError:
            raise TransientError(f"{call} answered with a cut-off body: {response.quote}", response) from None
        except InvalidBodyError as error:
            raise AnswerError(f"{call} answered {response.status} with {error}", response) from None
        memory.add_envelope(response.body)
        self._budget.hold(memory)
        return response

    def _refusal(self, response: Response) -> AnswerError:
        status = response.status
        problem = f"{response.call} answered {status} {reasons.get(status, '')}".rstrip() + f": {response.quote}"
        if status in TRANSIENT or is_rate_limit(response):
            return TransientError(problem, response)
        remedy = _REMEDIES.get(status, "Check the stream's path, params and pagination.")
        if not urls.may_see_credentials(response.url, self._base_url):
            remedy = f"{urls.shown(response.url)} is on another origin, so it got no credentials. Check base_url."
        return RefusedError(f"{problem}. {remedy}", response)


def check_size(
    call: Call, size: int, limit_mb: int, remedy: str = "Ask for smaller pages, or raise max_response_mb."
) -> None:
    if size > limit_mb << 20:
        raise ConnectorError(f"{call} answered with more than {limit_mb} MB.", remedy)


def is_rate_limit(response: Response) -> bool:
    return response.status == 429 or (response.status == 403 and wait_asked(response) is not None)


def wait_asked(response: Response) -> float | None:
    """The seconds that the API wants to pass before the next request."""
    value = response.headers.get("Retry-After", "") if response.status >= 400 else ""
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        moment = parsedate_to_datetime(value)
        return max(0.0, (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds())
    return _until_reset(response.headers)


def _until_reset(headers: Mapping[str, str]) -> float | None:
    for prefix in ("X-RateLimit-", "RateLimit-", "X-Rate-Limit-"):
        with suppress(ValueError):
            if headers.get(prefix + "Remaining") == "0":
                reset = float(headers.get(prefix + "Reset", ""))  # the seconds until then, or the moment in s or ms
                return max(0.0, reset if reset < 1e9 else reset / (1 if reset < 1e11 else 1000) - time.time())
    return None
