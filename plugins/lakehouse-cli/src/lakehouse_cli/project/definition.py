"""The Meltano definition of the `lakehouse` utility, from its settings."""

from typing import Any

from lakehouse_cli.project.refresh_settings import RefreshSettings
from lakehouse_cli.project.settings import UtilitySettings
from lakehouse_kit.config.settings import settings_schema
from lakehouse_kit.definitions import meltano_definition

#: The steps that a job may have, as in `lakehouse:refresh`.
_COMMANDS = {
    "refresh": {
        "args": "refresh --if-changed",
        "description": "Refresh Fabric's SQL endpoint and the semantic models, if a table has changed",
    }
}


def utility_definition() -> dict[str, Any]:
    schema = settings_schema(UtilitySettings)
    schema["properties"]["refresh"] = settings_schema(RefreshSettings)
    about = {
        "name": "lakehouse",
        "description": "Schedules, alerts, run history and reconciliation for a lakehouse.",
        "capabilities": [],
        "settings": schema,
    }
    definition = meltano_definition(about, "lakehouse", plugin_type="utilities", commands=_COMMANDS)
    del definition["capabilities"]
    return definition
