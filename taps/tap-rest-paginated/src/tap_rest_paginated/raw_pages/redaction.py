"""Redacts secrets from raw pages and their manifest, and changes nothing else in them."""

import hashlib
import re
from collections.abc import Collection, Mapping
from typing import Any

from lakehouse_kit import json_encoder, redact, spellings
from lakehouse_kit.jsonpath import finder
from lakehouse_kit.secrets import is_secret_response_header
from tap_rest_paginated.http.calls import Call, Response
from tap_rest_paginated.http.response_secrets import REDACTED, redact_links, secrets_in_links

SHORTEST_SECRET = 4  # anything shorter is a filler, such as the X that stands for no password

_ENVELOPE_ARRAY = re.compile(r"link|error|warning", re.IGNORECASE)
_PLACEHOLDER = re.compile(rf"{REDACTED}\w*__")


class Redactor:
    """Replaces secrets with the placeholders of one run.

    A header's value may be a key, or only a tenant that the records name too, so its placeholder says which header.
    A secret that the API issues gets a salted hash, so that two links which differ only in it still differ in a replay.
    """

    def __init__(self, headers: Mapping[str, str], params: Collection[str], run: str) -> None:
        self._placeholders = {value: f"{REDACTED}_{header.encode().hex()}__" for value, header in headers.items()}
        self._params = params
        self._salt = run.encode()

    def find(self, response: Response, in_request: set[str], path: str | None) -> tuple[set[str], set[str] | None]:
        """Return the response's own secrets to redact anywhere, and those to redact in its URLs, where None is all.

        `in_request` came from an earlier page. The records, at `path`, may hold signed URLs that a replay has to return
        unchanged. So only the headers and the envelope around the records are searched.
        """
        if response.body is None:  # an error has no records, and a replay takes nothing from it
            return set(response.secrets), None
        texts, records = _split(response.body, path)
        headers = (value for name, value in response.headers.items() if name.lower() != "set-cookie")
        envelope = "\n".join((*texts, *headers))
        in_links = secrets_in_links(self._configured(envelope))
        # A cookie that repeats a part of the request, such as a tenant's name, is no secret.
        request = str(response.call.headers) + response.call.url + (response.call.body or "")
        echoed = {secret for secret in response.secrets if _occurs(secret, envelope) and not _occurs(secret, request)}
        outside_links = redact_links(envelope) if in_links else envelope
        anywhere = {secret for secret in echoed | in_links | in_request if _occurs(secret, outside_links)}
        # Redacting a value that a record holds too would only corrupt the record.
        data = json_encoder.encode(records).decode("latin-1") if anywhere else ""
        return {secret for secret in anywhere if not _occurs(secret, data)}, in_links

    def text(self, text: str, secrets: Collection[str] = (), in_links: Collection[str] | None = None) -> str:
        """Redact the configured secrets, `secrets`, and the secret parameters of URLs: all, or those `in_links`."""

        def in_link(secret: str) -> str | None:
            is_wanted = in_links is None or secret in in_links
            return self._hashed(secret) if is_wanted and not _PLACEHOLDER.fullmatch(secret) else None

        text = self._configured(text)
        return self._without(redact_links(text, in_link) if in_links is None or in_links else text, secrets)

    def content(self, utf8: bytes, secrets: Collection[str], in_links: Collection[str] | None) -> bytes | None:
        """Return the redacted body, or None if it holds no secret."""
        # Latin-1 gives each byte a character, so the text is no larger than the body, and encodes to the same bytes.
        redacted = self.text(utf8.decode("latin-1"), secrets, in_links).encode("latin-1")
        return None if redacted == utf8 else redacted

    def headers(self, headers: Mapping[str, str], secrets: Collection[str]) -> dict[str, str]:
        return {name: self.text(headers[name], secrets) for name in headers if not is_secret_response_header(name)}

    def request(self, call: Call, secrets: Collection[str] = ()) -> dict[str, Any]:
        """The result is the same for a call and its replay, even if a configured secret has changed in between."""
        headers = {name: self.text(value, secrets) for name, value in call.headers}
        body = call.body and self.text(call.body, secrets)
        return {"method": call.method, "url": self.text(call.url, secrets), "headers": headers, "body": body}

    def placeholders_in(self, content: bytes) -> list[str]:
        return [placeholder for placeholder in self._placeholders.values() if placeholder.encode() in content]

    def header_checks(self, placeholders: Collection[str]) -> dict[str, str]:
        """Hash these headers' values, for a replay to compare. The hash is slow, since they may be keys."""
        return {
            placeholder: hashlib.pbkdf2_hmac("sha256", value.encode(), self._salt, 200_000, 4).hex()
            for value, placeholder in self._placeholders.items()
            if placeholder in placeholders
        }

    def restorable(self, checks: Mapping[str, str]) -> dict[str, str]:
        """Map placeholders to the values that are unchanged since the run. Any other would corrupt its records."""
        unchanged = dict(self.header_checks(checks).items() & checks.items())
        headers = {placeholder: value for value, placeholder in self._placeholders.items() if placeholder in unchanged}
        return headers | {self._hashed(value): value for value in self._params}

    def _configured(self, text: str) -> str:
        """Redact the secrets that come from the settings or from signing in."""
        return self._without(redact(text, self._placeholder), self._params)

    def _placeholder(self, secret: re.Match[str]) -> str:
        return secret[0] if len(secret[0]) < SHORTEST_SECRET else self._placeholders.get(secret[0], f"{REDACTED}__")

    def _hashed(self, secret: str) -> str:
        digest = hashlib.blake2b(secret.encode(errors="replace"), key=self._salt, digest_size=6)
        return f"{REDACTED}_h{digest.hexdigest()}__"

    def _without(self, text: str, secrets: Collection[str]) -> str:
        for secret in sorted(secrets, key=lambda secret: (-len(secret), secret)):
            for spelling in spellings(secret) if len(secret) >= SHORTEST_SECRET else ():
                text = text.replace(spelling, self._hashed(secret))
        return text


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
