"""Finds the secrets in a config, and then in what the tap printed."""

import base64
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from lakehouse_kit.config.credentials import credential_spans, dotted, texts
from lakehouse_kit.secrets import REDACTED, spellings

MIN_LENGTH = 6  # a shorter one would be found by chance


class Secrets:
    def __init__(self, config: Mapping[str, Any], declared: Collection[str]) -> None:
        """`declared` are the dotted names of the settings that are secret, whatever they are called."""
        self._config = config
        self._spans = {setting: sorted(credential_spans(setting, text)) for setting, text in texts(config)}
        # Beside a named credential, the rest of a secret group is the likes of `Accept` or an endpoint.
        groups = ([setting for setting in self._spans if is_within(setting, name)] for name in declared)
        whole = {setting for group in groups if not any(map(self._spans.get, group)) for setting in group}
        whole |= self._spans.keys() & declared
        found: dict[str, str] = {}
        plain = ""
        for setting, text in texts(config):
            spans = self._spans[setting]
            for start, end in reversed(spans or ([(0, len(text))] if setting in whole and text else [])):
                found |= dict.fromkeys((text[start:end], unquote(text[start:end])), setting)
                text = text[:start] + text[end:]
            plain += f"{text}\n"
        usable = {text: setting for text, setting in found.items() if len(text) >= MIN_LENGTH and text not in plain}
        #: The settings that are searched for, and those too short or also part of another setting.
        self.settings = sorted(set(usable.values()))
        self.unsearchable = sorted(set(found.values()) - set(usable.values()))
        self._spellings = {spelled: setting for text, setting in usable.items() for spelled in _spellings(text)}
        self._spellings |= {_mistyped(text): setting for text, setting in usable.items()}
        self._pattern = _any_of(self._spellings)
        # One that cannot be searched for is still kept out of the report.
        self._others = _any_of(found.keys() - usable.keys(), r"(?<!\w)(?:{})(?!\w)")

    def found_in(self, lines: Iterable[str]) -> set[str]:
        return {self._spellings[spelled] for line in lines for spelled in self._pattern.findall(line)}

    def redacted(self, text: str) -> str:
        return self._others.sub(REDACTED, self._pattern.sub(REDACTED, text))

    def mistyped(self) -> dict[str, Any]:
        """The config with wrong credentials. Addresses stay as they are, so the tap calls no other host."""

        def changed(value: Any, setting: str) -> Any:
            if isinstance(value, Mapping):
                return {name: changed(item, dotted(setting, name)) for name, item in value.items()}
            if isinstance(value, list):
                return [changed(item, dotted(setting, at)) for at, item in enumerate(value)]
            for start, _ in self._spans[setting] if setting in self.settings and isinstance(value, str) else ():
                value = value[:start] + _mistyped(value[start:])
            return value

        return dict(changed(self._config, ""))


def is_within(setting: str, name: str) -> bool:
    return f"{setting}.".startswith(f"{name}.")


def _any_of(texts: Iterable[str], form: str = "{}") -> re.Pattern[str]:
    return re.compile(form.format("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"))


def _mistyped(text: str) -> str:
    return ("y" if text.startswith("x") else "x") + text[1:]


def _spellings(text: str) -> Iterator[str]:
    """Yield spellings without the first character, so that they match the mistyped secret too."""
    if "\n" in text:  # a PEM key, of which a log line holds one line
        text = "-" + max(text.splitlines(), key=len)
    rest = text[1:] if len(text) > MIN_LENGTH else text
    yield from (text, repr(text)[1:-1], json.dumps(rest, ensure_ascii=False)[1:-1], *spellings(rest))
    for skipped in range(3):  # as it stands within Basic auth, wherever it starts
        data = rest.encode()[skipped:]
        if len(data) >= MIN_LENGTH:
            yield base64.b64encode(data[: len(data) // 3 * 3]).decode()
