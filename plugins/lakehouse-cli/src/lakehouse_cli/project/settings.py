"""The settings of the `lakehouse` utility in `meltano.yml`."""

import ast
from collections.abc import Callable, Iterable
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import reduce
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec
from msgspec import Meta

from lakehouse_kit import ConnectorError, add_secret, nearest, parse_duration, rejoin_dotted
from lakehouse_kit.config.secret_references import resolve_references
from lakehouse_kit.config.settings import SENSITIVE, Positive

RetryCount = Annotated[int, Meta(ge=0, le=100)]
#: A list of URLs, or one text with white space between them, as an environment variable has it.
Addresses = list[str] | str
#: When Meltano starts the utility, it passes these lists on as the text of a Python list.
_LISTS_OR_TEXT = {"alerts", "refresh.semantic_model_ids"}
#: Whatever uses one of these resolves its Key Vault references, so a vault that is down breaks nothing else.
_WITH_SECRETS = ("token", "alerts", "owner_alerts", "refresh")


class UtilitySettings(msgspec.Struct, frozen=True):
    loader: Annotated[str | None, Meta(description="The loader whose lakehouse to use; target-lakehouse if unset")] = (
        None
    )
    owners: Annotated[dict[str, str], Meta(description="Who answers for each table or extractor; * is a wildcard")] = {}
    max_age: Annotated[str | None, Meta(description="A table loaded longer ago than this, such as 26h, is stale")] = (
        None
    )
    retired: Annotated[list[str], Meta(description="Tables to leave out of the status, the page and alerts")] = []
    token: Annotated[str | None, SENSITIVE, Meta(description="The page's token; a new one at each start if unset")] = (
        None
    )
    time_zone: Annotated[str, Meta(description="The IANA time zone of the schedules, the page and alerts")] = "UTC"
    max_retries: Annotated[RetryCount, Meta(description="How often the service retries a failed run")] = 3
    retry_delay: Annotated[str, Meta(description="The wait before the first retry. It doubles each time")] = "1m"
    maintain_interval: Annotated[str, Meta(description="When the service runs maintain, as cron")] = "0 3 * * 0"
    alerts: Annotated[Addresses, SENSITIVE, Meta(description="The Apprise URLs that get every alert")] = []
    owner_alerts: Annotated[
        dict[str, Addresses | None],  # None comes of a variable that is not set, which must fail no load
        SENSITIVE,
        Meta(description="Apprise URLs by owner, for the alerts of their tables"),
    ] = {}
    max_slot_lag_mb: Annotated[Positive, Meta(description="Alert if a replication slot retains more log")] = 5000
    #: As written. `RefreshSettings` parses it.
    refresh: dict[str, Any] = {}

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        given = {name: value for name, value in config.items() if value not in (None, "")}
        for name in given.keys() & _LISTS_OR_TEXT:
            if isinstance(text := given[name], str) and text.startswith("["):
                try:
                    given[name] = ast.literal_eval(text)
                except (ValueError, SyntaxError):  # typed without quotes
                    given[name] = text[1:].rstrip().removesuffix("]")
        # Meltano gives each entry of an object as a setting of its own too.
        for group in ("owners", "owner_alerts"):
            entries = {key.partition(".")[2]: given.pop(key) for key in list(given) if key.startswith(f"{group}.")}
            given[group] = rejoin_dotted(given.get(group, entries))
        given["refresh"] = _take_refresh(given)
        for name in given.keys() - cls.__struct_fields__:
            guess = nearest(name, cls.__struct_fields__)
            raise ConnectorError(f"Unknown setting {name!r} of the lakehouse utility.", f"Did you mean {guess!r}?")
        plain = {name: value for name, value in given.items() if name not in _WITH_SECRETS}
        resolve_references(plain, {}, str)  # it refuses each one
        try:
            settings = msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise ConnectorError(f"Settings of the lakehouse utility: {error}.", "Correct meltano.yml.") from None
        for secret in (settings.token or "", *(name for name in settings.owner_alerts if "://" in name)):
            add_secret(secret)
        return settings

    def __post_init__(self) -> None:
        _ = self.stale_after, self.zone, parse_duration(self.retry_delay)

    @property
    def zone(self) -> ZoneInfo:
        try:
            return ZoneInfo(self.time_zone.strip())
        except (ZoneInfoNotFoundError, ValueError, OSError):
            remedy = "Write an IANA name, such as Europe/London or UTC."
            raise ConnectorError(f"There is no time zone named {self.time_zone!r}.", remedy) from None

    @property
    def has_alerts(self) -> bool:
        return bool(self.alerts or any(own != [] for own in self.owner_alerts.values()))

    @property
    def stale_after(self) -> timedelta | None:
        return parse_duration(self.max_age) if self.max_age else None

    def owner_of(self, table: str, extractor: str | None) -> str | None:
        """A table's own entry wins over its extractor's, and a longer pattern over a shorter."""

        def rank(pattern: str) -> tuple[bool, bool, int]:
            is_exact = not set(pattern) & set("*?[")
            return is_exact, is_exact and matches(table, pattern), len(pattern)

        found = [key for key in self.owners if matches(table, key) or (extractor and matches(extractor, key))]
        return self.owners[max(found, key=rank)] if found else None


def _take_refresh(given: dict[str, Any]) -> Any:
    """Nest the dotted names that Meltano gives. A sign-in alone turns nothing on: `.env` serves every environment."""
    refresh = given.get("refresh", {})
    for key in [key for key in given if key.startswith("refresh.")]:
        *groups, name = key.split(".")[1:]
        reduce(lambda group, inner: group.setdefault(inner, {}), groups, refresh)[name] = given.pop(key)
    return {} if refresh is False or (isinstance(refresh, dict) and refresh.keys() == {"auth"}) else refresh


def map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    """Return a copy of a JSON value, with `change` applied to each string in it but the keys."""
    if isinstance(value, dict):
        return {name: map_strings(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def original_names(stream: str, *stream_maps: dict[str, Any] | None) -> list[str]:
    """Return the stream's name, and those that it had before these stream maps, last first, renamed or copied it."""
    names = [stream]
    for maps in stream_maps:
        rules = ((key, rule) for key, rule in (maps or {}).items() if isinstance(rule, dict))
        names += [rule.get("__source__", key) for key, rule in rules if rule.get("__alias__", key) in names]
    return list(dict.fromkeys(names))


def select_tables(names: list[str], patterns: Iterable[str]) -> list[str]:
    """Return the names that match. A pattern that matches none is probably a typo."""
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise ConnectorError(f"No table matches {pattern!r}.", "`lakehouse status` lists them.")
    return [name for name in names if matches(name, *patterns)]


def matches(name: str, *patterns: str) -> bool:
    """Match a table's name in any case, with or without its schema."""
    spellings = (name.casefold(), name.casefold().split(".", 1)[-1])
    return any(fnmatchcase(spelling, pattern.strip().casefold()) for pattern in patterns for spelling in spellings)
