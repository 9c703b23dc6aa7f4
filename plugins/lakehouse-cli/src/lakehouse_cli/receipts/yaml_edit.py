"""Sets one extractor's `executable` in the text of a project file. Meltano's own writer would reformat the file."""

import json
import re
from contextlib import suppress
from typing import Any

import yaml

from lakehouse_kit import ConnectorError

_KEY = "executable"
_REST_OF_LINE = re.compile(r"[^\r\n]*")


def set_executable(text: str, extractor: str, executable: str | None) -> str | None:
    """Return the text with that executable, or with None without one. Return None if the extractor is not in it."""
    entries = _child(_child(yaml.compose(text), "plugins"), "extractors")
    nodes = entries.value if isinstance(entries, yaml.SequenceNode) else []
    names = [getattr(_child(node, "name"), "value", None) for node in nodes]
    if extractor not in names:
        return None
    at = names.index(extractor)
    edited = _edit(text, nodes[at], executable)

    # With an anchor or a merge key, the same edit could change other entries too.
    expected = yaml.safe_load(text)
    plugins = expected["plugins"]["extractors"]
    entry = {key: value for key, value in plugins[at].items() if key != _KEY}
    plugins[at] = entry if executable is None else entry | {_KEY: executable}
    with suppress(yaml.YAMLError):
        if yaml.safe_load(edited) == expected:
            return edited
    cause = f"The entry of {extractor} cannot be changed without changing others."
    raise ConnectorError(cause, "Write it out in full, without YAML anchors or aliases, and try again.")


def _edit(text: str, entry: Any, executable: str | None) -> str:
    value = executable and _scalar(executable)
    keys = [key.value for key, _ in entry.value]
    if _KEY in keys and value is not None:
        old = entry.value[keys.index(_KEY)][1]
        if old.value == executable:
            return text
        quote = old.style if old.style in ("'", '"') and value == executable else ""
        return text[: old.start_mark.index] + quote + value + quote + text[old.end_mark.index :]
    if _KEY in keys:
        key, old = entry.value[at := keys.index(_KEY)]
        if at == 0:  # the next key takes its place after the dash or the brace
            return text[: key.start_mark.index] + text[entry.value[1][0].start_mark.index :]
        if entry.flow_style:
            return text[: entry.value[at - 1][1].end_mark.index] + text[old.end_mark.index :]
        line_start = len(text[: key.start_mark.index].rstrip(" ").removesuffix("\n").removesuffix("\r"))
        return text[:line_start] + text[_line_end(text, old) :]
    if value is None:
        return text
    key, name = entry.value[keys.index("name")]
    if entry.flow_style:
        end, separator = name.end_mark.index, ", "
    else:
        end, separator = _line_end(text, name), ("\r\n" if "\r\n" in text else "\n") + " " * key.start_mark.column
    return f"{text[:end]}{separator}{_KEY}: {value}{text[end:]}"


def _scalar(value: str) -> str:
    """Quote the value, unless YAML reads it as this text wherever it stands."""
    is_plain = re.fullmatch(r"[\w./%-]+", value) and value[0] not in "%-" and yaml.safe_load(value) == value
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def _line_end(text: str, node: Any) -> int:
    return int(node.end_mark.index) + len(_REST_OF_LINE.findall(text, node.end_mark.index)[0])


def _child(node: yaml.Node | None, name: str) -> yaml.Node | None:
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return next((value for key, value in pairs if key.value == name), None)
