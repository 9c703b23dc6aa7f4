"""Decides which of a response's own secrets to take out of its raw page.

The records are data, and may hold signed URLs of their own. Replay has to give them back as they came, so secrets are
looked for in the headers and in the envelope around the records.
"""

import re
from dataclasses import dataclass
from typing import Any

from lakehouse_kit import json_encoder, spellings
from tap_rest_paginated.http import response_secrets
from tap_rest_paginated.http.calls import Response
from tap_rest_paginated.raw_pages.masking import Masks
from tap_rest_paginated.response.paths import find_all

_ENVELOPE_ARRAY = re.compile(r"link|error|warning", re.IGNORECASE)


@dataclass(frozen=True)
class Found:
    #: To mask wherever they stand in the body or a header.
    anywhere: set[str]
    #: To mask in the body where they are a parameter of a URL. None means every secret parameter.
    in_links: set[str] | None
    #: To mask in the request, which took them from an earlier page.
    in_request: set[str]


class PageSecrets:
    """For the responses of one stream."""

    def __init__(self, masks: Masks, records_path: str | None) -> None:
        self._masks = masks
        self._records_path = records_path and re.sub(r"(?<!\.)(\[\*\]|\.\*)$", "", records_path.strip())
        self._masked: set[str] = set()

    def find(self, response: Response) -> Found:
        in_request = self._masked & response.secrets
        if response.body is None:  # an error has no records, and replay takes nothing from it
            return Found(set(response.secrets), None, in_request)
        texts, records = self._split(response.body)
        headers = (value for name, value in response.headers.items() if name.lower() != "set-cookie")
        envelope = "\n".join((*texts, *headers))
        in_links = response_secrets.in_links(self._masks.configured(envelope))
        # A cookie that repeats a part of the request, such as a tenant's name, is no secret.
        request = str(response.call.headers) + response.call.url + (response.call.body or "")
        echoed = {one for one in response.secrets if _is_in(one, envelope) and not _is_in(one, request)}
        # Those that also stand outside a link. Masking one that a record holds would only spoil the record.
        bare = response_secrets.redact_links(envelope) if in_links else envelope
        anywhere = {one for one in echoed | in_links | in_request if _is_in(one, bare)}
        if anywhere:
            data = json_encoder.encode(records).decode("latin-1")
            anywhere = {one for one in anywhere if not _is_in(one, data)}
        self._masked |= anywhere | in_links
        return Found(anywhere, in_links, in_request)

    def _split(self, body: Any) -> tuple[list[str], list[Any]]:
        """The strings of the envelope, and the values that hold the records."""
        at_path = set(map(id, find_all(self._records_path, body))) if self._records_path else None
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


def _is_in(secret: str, text: str) -> bool:
    return any(spelling in text for spelling in spellings(secret))
