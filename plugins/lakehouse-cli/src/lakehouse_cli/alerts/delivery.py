"""Sends alerts through Apprise. Each address has an outbox on the local disk, since the lakehouse may be down."""

import hashlib
import logging
import re
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec
from filelock import FileLock

from lakehouse_cli.alerts.messages import Message, messages_for
from lakehouse_cli.alerts.transitions import Condition, Reported, changes
from lakehouse_cli.jobs.service_state import read_json, save_json, service_folder
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.settings import Addresses, UtilitySettings
from lakehouse_kit import ConnectorError, describe, nearest
from lakehouse_kit.cloud.key_vault import resolve_secret
from lakehouse_kit.secrets import redact

MAX_WAITING = 50
_SEND_SECONDS = 30
_LOCK_SECONDS = 120


class Recipient(msgspec.Struct, frozen=True):
    #: Where the address stands in the settings. The address itself is a secret.
    label: str
    address: str
    #: Whose alerts it gets, in lower case. None stands for everyone's.
    owners: frozenset[str | None]

    def wants(self, condition: Condition) -> bool:
        return None in self.owners or _owner_key(condition.owner or "") in self.owners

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


def recipients(settings: UtilitySettings) -> list[Recipient]:
    """An address that stands in several places gets each alert once."""
    groups: list[tuple[str, str | None, Addresses]] = [("alerts", None, settings.alerts)]
    groups += [(f"owner_alerts.{name}", _owner_key(name), own) for name, own in settings.owner_alerts.items()]
    found: dict[str, Recipient] = {}
    for setting, owner, addresses in groups:
        for number, address in enumerate(addresses.split() if isinstance(addresses, str) else addresses, 1):
            known = found.get(address, Recipient(f"address {number} of {setting}", address, frozenset()))
            found[address] = Recipient(known.label, address, known.owners | {owner})
    return list(found.values())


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
            outbox.waiting = (outbox.waiting + messages_for(news, self.project, self._zone))[-MAX_WAITING:]
            try:
                _save(path, outbox)
                while outbox.waiting:
                    recipient.send(outbox.waiting[0])
                    del outbox.waiting[0]
                    _save(path, outbox)
            except Exception as error:
                errors.append(f"An alert to {recipient.label} was not sent, and will be tried again: {describe(error)}")
        return errors


def _save(path: Path, outbox: Outbox) -> None:
    with suppress(OSError):  # a full disk is worth an alert, even one that repeats
        save_json(path, outbox)


def _owner_key(owner: str) -> str:
    return owner.strip().casefold()
