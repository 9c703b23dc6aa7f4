"""The Meltano definition of the `lakehouse` utility, from its settings."""

from typing import Any

from lakehouse_cli.project.settings import UtilitySettings
from lakehouse_kit.config.settings import settings_schema
from lakehouse_kit.definitions import meltano_definition


def utility_definition() -> dict[str, Any]:
    about = {
        "name": "lakehouse",
        "description": "Schedules, alerts, run history and reconciliation for a lakehouse.",
        "capabilities": [],
        "settings": settings_schema(UtilitySettings),
    }
    definition = meltano_definition(about, "lakehouse", plugin_type="utilities")
    del definition["capabilities"]
    return definition
