"""Refreshes a semantic model with Power BI's Refresh Dataset, and waits for the outcome.

It asks for a standard refresh and reads the refresh history, since shared capacity has neither enhanced refreshes nor
the details that `Location` leads to.
"""

import json
from contextlib import suppress

import msgspec

from lakehouse_cli.project.refresh_settings import SemanticModel
from lakehouse_cli.refresh.api import Api, decode, error_text, id_in_location, refusal
from lakehouse_kit import ConnectorError, excerpt

_REFUSED = (400, 409)
_LOOK = "See the model's refresh history in Power BI, and then run `lakehouse refresh`."


class _Refresh(msgspec.Struct, rename="camel"):
    status: str
    request_id: str | None = None
    service_exception_json: str | None = None

    @property
    def is_running(self) -> bool:
        return self.status in ("Unknown", "NotStarted", "InProgress")

    @property
    def reason(self) -> str:
        details = self.service_exception_json or ""
        with suppress(ValueError):
            details = error_text(json.loads(details)) or details
        return excerpt(details, 400) or "no reason given"


class _History(msgspec.Struct):
    value: list[_Refresh]  # newest first


def refresh_semantic_model(api: Api, model: SemanticModel) -> None:
    path = f"/v1.0/myorg/groups/{model.workspace_id}/datasets/{model.id}/refreshes"
    ids = _start(api, path)
    while True:
        api.pause("the refresh")
        # Just after the request, the newest entry may still be an earlier refresh.
        own = next((one for one in _history(api, path) if (one.request_id or "").lower() in ids), None)
        if own and own.status == "Completed":
            return
        if own and not own.is_running:
            raise ConnectorError(f"the refresh ended as {own.status} ({own.reason}).", _LOOK)


def _start(api: Api, path: str) -> set[str]:
    """Return the ids by which the history may know the refresh.

    One that is under way may have read the tables before the load, so this waits for it and starts another. Only
    its English tells that refusal from others, so the history decides.
    """
    was_idle = False
    while True:
        response = api.send(path, {"notifyOption": "NoNotification"}, expected=_REFUSED, is_repeatable=False)
        if response.status_code not in _REFUSED:
            break
        is_idle = not _is_busy(api, path)
        if is_idle and was_idle:  # the first time, the other refresh may have ended just now
            raise refusal(response, f"Shared capacity allows eight refreshes a day. {_LOOK}")
        was_idle = is_idle
        api.pause("an earlier refresh")
        while _is_busy(api, path):
            api.pause("an earlier refresh")
    ids = (response.headers.get("RequestId"), response.headers.get("x-ms-request-id"), id_in_location(response))
    if not any(ids):
        raise ConnectorError("Power BI accepted the request, but named no refresh to wait for.", _LOOK)
    return {one.lower() for one in ids if one}


def _is_busy(api: Api, path: str) -> bool:
    return any(refresh.is_running for refresh in _history(api, path)[:1])


def _history(api: Api, path: str) -> list[_Refresh]:
    return decode(api.send(f"{path}?$top=20"), _History).value
