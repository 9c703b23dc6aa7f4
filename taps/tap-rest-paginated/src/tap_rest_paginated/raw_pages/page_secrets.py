"""Decides which of a response's own secrets to redact from its raw page.

The records are data, and may hold signed URLs of their own. A replay has to return them unchanged, so only the headers
and the envelope around the records are searched.
"""

import re
from typing import Any, NamedTuple

from lakehouse_kit import json_encoder, spellings
from lakehouse_kit.jsonpath import finder
from tap_rest_paginated.http import response_secrets
from tap_rest_paginated.http.calls import Response
from tap_rest_paginated.raw_pages.redaction import Redactor

_ENVELOPE_ARRAY = re.compile(r"link|error|warning", re.IGNORECASE)


class PageSecrets(NamedTuple):
    anywhere: set[str]  # to redact wherever they occur in the body or a header
    in_links: set[str] | None  # to redact in the body where they are a URL's parameter; None means all secret ones


def find_secrets(response: Response, in_request: set[str], redactor: Redactor, records_path: str | None) -> PageSecrets:
    """`in_request` has the secrets that the request took from an earlier page."""
    if response.body is None:  # an error has no records, and a replay takes nothing from it
        return PageSecrets(set(response.secrets), None)
    texts, records = _split(response.body, records_path)
    headers = (value for name, value in response.headers.items() if name.lower() != "set-cookie")
    envelope = "\n".join((*texts, *headers))
    in_links = response_secrets.in_links(redactor.configured(envelope))
    # A cookie that repeats a part of the request, such as a tenant's name, is no secret.
    request = str(response.call.headers) + response.call.url + (response.call.body or "")
    echoed = {secret for secret in response.secrets if _occurs(secret, envelope) and not _occurs(secret, request)}
    outside_links = response_secrets.redact_links(envelope) if in_links else envelope
    anywhere = {secret for secret in echoed | in_links | in_request if _occurs(secret, outside_links)}
    # Redacting a value that a record holds too would only corrupt the record.
    data = json_encoder.encode(records).decode("latin-1") if anywhere else ""
    return PageSecrets({secret for secret in anywhere if not _occurs(secret, data)}, in_links)


def _split(body: Any, records_path: str | None) -> tuple[list[str], list[Any]]:
    """Return the strings of the envelope, and the values that hold the records."""
    array_path = records_path and re.sub(r"(?<!\.)(\[\*\]|\.\*)$", "", records_path.strip())
    at_path = set(map(id, finder(array_path)(body))) if array_path else None
    texts, records, nodes = [], [], [("", body)]
    while nodes:
        name, node = nodes.pop()
        if isinstance(node, str):
            texts.append(node)
        elif id(node) in at_path if at_path else isinstance(node, list) and not _ENVELOPE_ARRAY.search(name):
            records.append(node)
        elif isinstance(node, dict):
            nodes += node.items()
        elif isinstance(node, list):
            texts += (item for item in node if isinstance(item, str))
            nodes += ((name, item) for item in node if item and isinstance(item, dict | list))
    return texts, records


def _occurs(secret: str, text: str) -> bool:
    return any(spelling in text for spelling in spellings(secret))
