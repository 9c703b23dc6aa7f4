"""Edits the text of a project file, and leaves the rest as it is. Meltano's own writer would reformat the file."""

import copy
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


def append(text: str, path: tuple[str, ...], item: Any) -> str:
    """Return the text with `item` at the end of the list at `path`, which is added if it is missing."""
    edited = _append(text, path, item)
    expected = inner = yaml.safe_load(text)
    with suppress(yaml.YAMLError, AttributeError, TypeError):
        for name in path[:-1]:
            inner[name] = inner = copy.copy(inner.get(name)) or {}  # a copy, since an alias may share it
        inner[path[-1]] = [*(inner.get(path[-1]) or []), item]
        if yaml.safe_load(edited) == expected:
            return edited
    cause = f"Nothing can be added to {'.'.join(path)} in meltano.yml without changing other entries."
    raise ConnectorError(cause, "Write it out as a list, without YAML anchors or aliases, and try again.")


def _append(text: str, path: tuple[str, ...], item: Any) -> str:
    key: Any = None
    node: Any = yaml.compose(text)
    is_flow = False
    while path and _child(node, path[0]):
        is_flow = node.flow_style
        (key, node), path = next(pair for pair in node.value if pair[0].value == path[0]), path[1:]
    addition: Any = [item]
    for name in reversed(path):
        addition = {name: addition}
    start, end, inline = node.start_mark.index, node.end_mark.index, json.dumps(addition, ensure_ascii=False)
    if isinstance(node, yaml.ScalarNode) or not node.value:  # null, [] or {}
        if is_flow or not key:
            return f"{text[:start]} {inline}{text[end:]}"
        before = text[:start].rstrip()
        return _insert_lines(before + text[end:], len(before), addition, key.start_mark.column + 2)
    # A block's own end is at the next key, past the comments that belong to that key.
    tokens = [one for one in yaml.scan(text) if one.start_mark.index < min(end, one.end_mark.index)]
    if node.flow_style:
        end = next(one for one in tokens[-2::-1] if not isinstance(one, yaml.FlowEntryToken)).end_mark.index
        return f"{text[:end]}, {inline[1:-1]}{text[end:]}"
    return _insert_lines(text, tokens[-1].end_mark.index, addition, node.start_mark.column)


def _insert_lines(text: str, after: int, value: Any, column: int) -> str:
    """Write the value in block style, below the line in which the text before `after` ends."""
    at = after if text[after - 1] == "\n" else text.find("\n", after) + 1 or len(text)
    lines = yaml.dump(value, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=1000)
    lines = "\n" * (text[at - 1] != "\n") + "".join(f"{' ' * column}{line}\n" for line in lines.split("\n")[:-1])
    return text[:at] + lines.replace("\n", "\r\n" if "\r\n" in text else "\n") + text[at:]


class _Dumper(yaml.SafeDumper):
    """Writes each setting on a line of its own, and indents lists."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        return super().represent_mapping(tag, mapping, flow_style=False)

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """Meltano reads YAML 1.2, in which more is a number than PyYAML thinks, such as 1e3 and 089."""
        is_like_number = tag.endswith(":str") and re.fullmatch(r"[-+.\d][\w.+-]*", value)
        return super().represent_scalar(tag, value, "'" if is_like_number else style)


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
