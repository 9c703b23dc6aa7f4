"""A plugin's Meltano definition and its table of settings, from what its `--about` prints."""

import json
from collections.abc import Iterator
from typing import Any

from lakehouse_kit.config.settings import JsonSchema, Settings

_KINDS = ("string", "integer", "boolean", "array", "object")


def meltano_definition(about: dict[str, Any], variant: str, **overrides: Any) -> dict[str, Any]:
    """In the form of a lock file, which `meltano add --from-ref` takes too."""
    is_tap = "discover" in about["capabilities"]
    settings = [
        {"name": name, "kind": _kind(setting)}
        | ({"description": setting["description"]} if "description" in setting else {})
        | ({"sensitive": True} if setting.get("secret") else {})
        for name, setting in leaves(about["settings"]).items()
    ]
    namespace = about["name"].replace("-", "_")
    # `--from-ref` drops the first, and keeps the second.
    fresh_catalog = {"use_cached_catalog": False, "env": {f"{namespace.upper()}__USE_CACHED_CATALOG": "false"}}
    return {
        "plugin_type": "extractors" if is_tap else "loaders",
        "name": about["name"],
        "namespace": namespace,
        "variant": variant,
        "description": about["description"],
        "executable": about["name"],
        "capabilities": about["capabilities"],
        **(fresh_catalog if is_tap else {}),
        "settings": settings,
    } | overrides


def _kind(setting: JsonSchema) -> str:
    """A number that may be a fraction is a string: Meltano 4.4 crashes on "2.5" as a `decimal` or an `integer`."""
    if setting.get("format") == "date-time":
        return "date_iso8601"
    declared = setting.get("type")
    kinds = [kind for kind in declared if kind != "null"] if isinstance(declared, list) else [declared]
    return str(kinds[0]) if len(kinds) == 1 and kinds[0] in _KINDS else "string"


def settings_table(about: dict[str, Any]) -> str:
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, setting in leaves(about["settings"]).items():
        default = setting.get("default")
        shown = "" if default in (None, "", [], {}) else f"`{json.dumps(default).strip(chr(34))}`"
        choices = ", ".join(f"`{choice}`" for choice in setting.get("enum", ()))
        words = filter(None, (setting.get("description"), choices, "Sensitive" if setting.get("secret") else None))
        required = "required" if name in about["settings"].get("required", ()) else ""
        rows.append(f"| `{name}` | {shown or required} | {'. '.join(words).replace('|', '&#124;')} |")
    return "\n".join(rows)


def leaves(schema: JsonSchema) -> dict[str, JsonSchema]:
    """Each setting by its dotted name. One that several variants of a group share is listed once."""
    found: dict[str, JsonSchema] = {}
    for name, setting in _dotted_settings(schema, ""):
        known = found.setdefault(name, dict(setting))
        if "enum" in setting:
            known["enum"] = list(dict.fromkeys([*known.get("enum", ()), *setting["enum"]]))
        if setting.get("secret"):
            known["secret"] = True
    # Required settings come first, and the standard ones last.
    required, standard = schema.get("required", ()), Settings.__struct_fields__
    return dict(sorted(found.items(), key=lambda item: (item[0] not in required, item[0].split(".")[0] in standard)))


def _dotted_settings(schema: JsonSchema, prefix: str) -> Iterator[tuple[str, JsonSchema]]:
    for name, setting in schema["properties"].items():
        groups = [variant for variant in setting.get("anyOf", [setting]) if "properties" in variant]
        for group in groups:
            yield from _dotted_settings(group, f"{prefix}{name}.")
        if not groups:
            yield prefix + name, setting
