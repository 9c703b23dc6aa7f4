"""Keeps secrets out of raw pages and their manifest, and changes nothing else in them."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from lakehouse_kit import redact, spellings
from tap_rest_paginated.http import response_secrets
from tap_rest_paginated.http.response_secrets import REDACTED

SHORTEST_SECRET = 4  # anything shorter is a filler, such as the X that stands for no password

_ANY_MARK = re.compile(rf"{REDACTED}\w*__")
_PRIVATE_HEADER = re.compile(r"cookie|auth|access.?token|refresh|secret|api.?key|jwt|[cx]srf|session|^location", re.I)


class Masks:
    """The placeholders of one kept run.

    A header's value may be a key, or only a tenant that the records name too, so its placeholder says which header.
    A secret that the API issues gets a salted hash, so that two links which differ only in it still differ in a replay.
    """

    def __init__(self, headers: Mapping[str, str], params: Collection[str], run: str) -> None:
        self._marks = {value: f"{REDACTED}_{place.encode().hex()}__" for value, place in headers.items()}
        self._params = params
        self._run = run.encode()

    def configured(self, text: str) -> str:
        """`text` without the secrets that come from the settings or from signing in."""
        return self._without(redact(text, self._mark), self._params)

    def text(self, text: str, secrets: Collection[str] = (), in_links: Collection[str] | None = None) -> str:
        """`text` without `secrets` too, and without the secret parameters of its URLs: all, or those `in_links`."""

        def link_mark(secret: str) -> str | None:
            is_wanted = in_links is None or secret in in_links
            return self._hashed(secret) if is_wanted and not _ANY_MARK.fullmatch(secret) else None

        text = self.configured(text)
        if in_links is None or in_links:
            text = response_secrets.redact_links(text, link_mark)
        return self._without(text, secrets)

    def content(self, utf8: bytes, secrets: Collection[str], in_links: Collection[str] | None) -> bytes:
        # Latin-1 gives each byte a character, so the text is no larger than the body, and turns back into the same.
        masked = self.text(utf8.decode("latin-1"), secrets, in_links).encode("latin-1")
        return utf8 if masked == utf8 else masked

    def headers(self, headers: Mapping[str, str], secrets: Collection[str]) -> dict[str, str]:
        return {name: self.text(value, secrets) for name, value in headers.items() if not _PRIVATE_HEADER.search(name)}

    def request(
        self, method: str, url: str, headers: Iterable[tuple[str, str]], body: str | None, secrets: Collection[str] = ()
    ) -> dict[str, Any]:
        """The same for a call and for its replay, also when a configured secret has changed in between."""
        return {
            "method": method,
            "url": self.text(url, secrets),
            "headers": {name: self.text(value, secrets) for name, value in headers},
            "body": body and self.text(body, secrets),
        }

    def _mark(self, secret: re.Match[str]) -> str:
        return secret[0] if len(secret[0]) < SHORTEST_SECRET else self._marks.get(secret[0], f"{REDACTED}__")

    def _hashed(self, secret: str) -> str:
        digest = hashlib.blake2b(secret.encode(errors="replace"), key=self._run, digest_size=6)
        return f"{REDACTED}_h{digest.hexdigest()}__"

    def _without(self, text: str, secrets: Collection[str]) -> str:
        for secret in sorted(secrets, key=lambda secret: (-len(secret), secret)):
            for spelling in spellings(secret) if len(secret) >= SHORTEST_SECRET else ():
                text = text.replace(spelling, self._hashed(secret))
        return text

    def marks_in(self, content: bytes) -> list[str]:
        return [mark for mark in self._marks.values() if mark.encode() in content]

    def checks(self, marks: Collection[str]) -> dict[str, str]:
        """What shows later whether these headers still have their values. It is slow, since they may be keys."""
        return {
            mark: hashlib.pbkdf2_hmac("sha256", value.encode(), self._run, 200_000, 4).hex()
            for value, mark in self._marks.items()
            if mark in marks
        }

    def unchanged(self, checks: Mapping[str, str]) -> dict[str, str]:
        """By mark, the values that are still the kept run's. Any other would put wrong text into its records."""
        now = self.checks(checks)
        headers = {mark: value for value, mark in self._marks.items() if mark in now and now[mark] == checks[mark]}
        return headers | {self._hashed(value): value for value in self._params}
