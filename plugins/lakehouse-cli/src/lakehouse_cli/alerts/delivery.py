"""Sends alerts through Apprise. Each address has an outbox on the local disk, since the lakehouse may be down."""

import hashlib
import logging
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec
from filelock import FileLock

from lakehouse_cli.alerts.messages import Message, messages_for
from lakehouse_cli.alerts.transitions import Condition, Reported, changes
from lakehouse_cli.jobs.service_state import service_folder
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.json_files import read_json, save_json
from lakehouse_cli.project.settings import Addresses, UtilitySettings
from lakehouse_kit import ConnectorError, describe, nearest
from lakehouse_kit.cloud.key_vault import resolve_secret
from lakehouse_kit.secrets import redact

MAX_WAITING = 50
#: After this many failures in a row, an address may be one that takes its messages and still reports an error.
_QUICK_TRIES = 5
_SEND_SECONDS = 30
_LOCK_SECONDS = 120


class Recipient(msgspec.Struct, frozen=True):
    #: Where the address stands in the settings. The address itself is a secret.
    label: str
    address: str
    #: Whose alerts it gets, in lower case. None stands for everyone's, and "" for those that have no owner.
    owners: frozenset[str | None]

    def wants(self, condition: Condition) -> bool:
        is_for_all = condition.subject == "lakehouse"  # nothing is known of anyone's tables without it
        return is_for_all or None in self.owners or _owner_key(condition.owner or "") in self.owners

    def send(self, message: Message) -> None:
        apprise = self.connect()
        result = apprise.notify(message.body, message.title, message.level, "text", timeout=_SEND_SECONDS)
        if not result:
            reason = " ".join(entry.message for entry in result.logs()) or "The service did not take it."
            # Apprise may quote any part of the address.
            parts = re.findall(r"[^/:@?&=,]{6,}", resolve_secret(self.address).partition("://")[2])
            raise ConnectorError(redact(reason, also=[*parts, *map(unquote, parts)]), "Check the address.")

    def connect(self) -> Any:
        import apprise  # slow to import

        if not self.address:
            raise ConnectorError("It is empty.", "Set the variable that it names, in .env.")
        logging.getLogger("apprise").propagate = False
        # Its icons would be loaded from another site.
        asset = apprise.AppriseAsset(app_id="Lakehouse", app_desc="Lakehouse", image_url_mask="", image_url_logo="")
        found = apprise.Apprise(asset=asset)
        if not found.add(resolve_secret(self.address).strip()):
            raise ConnectorError("It is no URL that Apprise knows.", "Write it like slack://… or mailtos://….")
        return found


class Outbox(msgspec.Struct):
    reported: Reported = Reported()
    waiting: list[Message] = []
    #: How many of the last of those have never been tried.
    untried: int = 0
    #: Failed tries in a row, the last one's error, and when to make the next unless there is news.
    failures: int = 0
    error: str = ""
    retry_at: datetime | None = None


def recipients(settings: UtilitySettings) -> list[Recipient]:
    """An address that stands in several places gets each alert once. Without `alerts`, owners get the ownerless."""
    groups: list[tuple[str, set[str | None], Addresses | None]] = []
    groups += [("alerts", {None}, settings.alerts)] if settings.alerts else []
    ownerless = set() if settings.alerts else {""}
    for name, addresses in settings.owner_alerts.items():
        groups.append((f"owner_alerts.{name}", {_owner_key(name), *ownerless}, addresses))
    found: dict[str, Recipient] = {}
    for setting, owners, addresses in groups:
        for number, address in enumerate(_split(addresses), 1):
            known = found.get(address, Recipient(f"address {number} of {setting}", address, frozenset()))
            found[address] = Recipient(known.label, address, known.owners | owners)
    return list(found.values())


def _split(addresses: Addresses | None) -> list[str]:
    """Apprise would take several URLs as one address, and all would get a message again while one refused it."""
    texts = addresses if isinstance(addresses, list) else (addresses or "").split() or [""]
    return [url for text in texts for url in re.split(r"[\s,;]+(?=\w+://|$)", text.strip()) if url or not text]


def refuse_unknown_owners(settings: UtilitySettings) -> None:
    owners = list(settings.owners.values())
    for name in settings.owner_alerts:
        if _owner_key(name) not in map(_owner_key, owners):
            remedy = f"Did you mean {nearest(name, owners)!r}?" if owners else "Give them a table under owners."
            raise ConnectorError(f"owner_alerts names {name!r}, who owns no table.", remedy)


class Notifier:
    """Keeps what it needs of the project, so that it still works when meltano.yml no longer can be read."""

    def __init__(self, context: CliContext) -> None:
        project = context.project
        self.recipients, self._zone = recipients(context.settings), context.settings.zone
        self.project = project.root.name + (f" ({project.environment})" if project.environment else "")
        self.folder = service_folder(project)

    def lock(self) -> FileLock:
        """Hold it from observing to reporting, or an older observation could follow a newer one."""
        return FileLock(self.folder / "alerts.lock", timeout=_LOCK_SECONDS)

    def report(self, observed: list[Condition]) -> list[str]:
        """Send each recipient its news, after what is still waiting. Return a line for each that cannot be reached."""
        errors, now = [], datetime.now(UTC)
        has_all_tables = any(one.subject == "lakehouse" and one.state == "ok" for one in observed)
        for recipient in self.recipients:
            path = self.folder / f"outbox-{hashlib.sha256(recipient.address.encode()).hexdigest()[:12]}.json"
            outbox, wanted = read_json(path, Outbox) or Outbox(), list(filter(recipient.wants, observed))
            news, outbox.reported = changes(outbox.reported, wanted, now, has_all_tables=has_all_tables)
            messages = messages_for(news, self.project, self._zone)
            outbox.waiting = (outbox.waiting + messages)[-MAX_WAITING:]
            outbox.untried += len(messages)
            _save(path, outbox)
            if messages or not outbox.retry_at or not now < outbox.retry_at <= now + timedelta(hours=1):
                _send_waiting(recipient, outbox, path, now)
            if outbox.waiting:
                errors.append(f"An alert to {recipient.label} was not sent, and will be tried again: {outbox.error}")
        return errors


def _send_waiting(recipient: Recipient, outbox: Outbox, path: Path, now: datetime) -> None:
    try:
        while outbox.waiting:
            recipient.send(outbox.waiting[0])
            del outbox.waiting[0]
            outbox.failures, outbox.error, outbox.retry_at = 0, "", None
            outbox.untried = min(outbox.untried, len(outbox.waiting))
            _save(path, outbox)
    except Exception as error:
        outbox.failures, outbox.error = outbox.failures + 1, describe(error)
        outbox.untried = min(outbox.untried, len(outbox.waiting) - 1)
        if outbox.failures > _QUICK_TRIES:
            outbox.retry_at = now + timedelta(minutes=min(60, 2 ** min(outbox.failures - _QUICK_TRIES, 6)))
            _send_past_the_first(recipient, outbox)
        _save(path, outbox)


def _send_past_the_first(recipient: Recipient, outbox: Outbox) -> None:
    """A message that always fails must not hold up the news. If a later one is taken, the fault was its own."""
    for _ in range(min(outbox.untried, _QUICK_TRIES)):
        at, outbox.untried = -outbox.untried, outbox.untried - 1
        with suppress(Exception):
            recipient.send(outbox.waiting[at])
            del outbox.waiting[at], outbox.waiting[0]
            outbox.failures, outbox.retry_at = 0, None
            return


def _save(path: Path, outbox: Outbox) -> None:
    try:
        save_json(path, outbox)
    except OSError:  # a full disk still has the file's own blocks. Unsaved, each check would repeat the alerts
        with suppress(OSError), path.open("r+b") as file:
            file.write(msgspec.json.encode(outbox))
            file.truncate()


def _owner_key(owner: str) -> str:
    return owner.strip().casefold()
