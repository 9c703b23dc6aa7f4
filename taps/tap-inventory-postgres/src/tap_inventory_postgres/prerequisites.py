"""`--test`: all that stands between the tap and the rows, at once."""

from tap_inventory_postgres import address
from tap_inventory_postgres.catalog import Catalog
from tap_inventory_postgres.discovery import unknown_schemas
from tap_inventory_postgres.failures import STEPS, ConnectError
from tap_inventory_postgres.gateway import Gateway
from tap_inventory_postgres.settings import TapSettings


def failed_link(gateway: Gateway, settings: TapSettings, first: ConnectError) -> tuple[list[str], list[str]]:
    """All that can be known without a session, and the steps that cannot: no password goes over a failed link."""
    found = [first, *address.unusable_files(settings)]
    if settings.tunnel:
        from tap_inventory_postgres.tunnel import unusable_keys

        found += unusable_keys(settings.tunnel)
    elif first.step == "TLS":  # perhaps of a file, before the server was tried
        found += gateway.knock()
    failed = min(STEPS.index(error.step) for error in found)
    return list(dict.fromkeys(map(str, found))), [step for step in STEPS[failed + 1 :] if step != "SSH"]


def failed_grants(gateway: Gateway, settings: TapSettings) -> list[str]:
    """What no stream would report, because the role cannot see enough for there to be one."""
    session = gateway.session()
    relations = Catalog(session, settings.source_timezone).relations([], settings.filter_schemas)
    hidden = [relation for relation in relations if relation.forbidden and not relation.columns]
    if not settings.filter_schemas and len(hidden) < len(relations):
        hidden = []  # a role is rarely meant to read everything
    return unknown_schemas(session, settings) + [
        f"Grants: the role may not read {relation.sql}. Ask the administrator for: {relation.grant(gateway.role)}"
        for relation in hidden
        if relation.stream not in settings.named_streams
    ]
