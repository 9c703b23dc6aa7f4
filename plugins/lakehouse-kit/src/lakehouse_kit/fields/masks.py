"""The fields that the user keeps from arriving as the source has them."""

import re
from collections.abc import Collection, Iterable

from lakehouse_kit.fields.stream_maps import REMOVING, MappedStream
from lakehouse_kit.protocol.receipts import digest

LEFT_OUT = "left out"
_LOOKUP = re.compile(r"""(?:_|record)(?:\[|\.get\()(['"])([^'"]*)\1[])]""")


def masks(
    mapped: MappedStream, fields: Collection[str], deselected: Collection[str], *, is_open: bool
) -> dict[str, str]:
    """As a receipt has them. An open schema may have more than `fields`.

    It must not depend on the rows: a mask that seemed to come and go would clear values that were masked already.
    """
    rule = {name: _plain(name, text) for name, text in mapped.rule.items() if not name.startswith("__")}
    unruled = fields if mapped.rule.get("__else__", "") in REMOVING else ()
    found = {name: LEFT_OUT for name in sorted({*deselected, *unruled}) if name not in rule and name not in mapped.keys}
    for name, text in rule.items():
        if text in REMOVING:
            found[name] = LEFT_OUT
        elif text != name and (is_open or name in fields or name in deselected or name in mapped.keys):
            found[name] = str(text)
    renamed = [text for name, text in rule.items() if text != name and text not in deselected]
    return {digest(name): digest(how) for name, how in found.items() if not (how == LEFT_OUT and name in renamed)}


def nested_masks(paths: Iterable[str]) -> dict[str, str]:
    """For deselected fields inside objects, by dotted path. `address.` stands for the JSON text that holds one."""
    hidden = sorted(set(paths))
    holders = {path[: at + 1] for path in hidden for at, character in enumerate(path) if character == "."}
    inside = {holder: str([path for path in hidden if path.startswith(holder)]) for holder in sorted(holders)}
    return {digest(name): digest(how) for name, how in (dict.fromkeys(hidden, LEFT_OUT) | inside).items()}


def mask_names(field: str, separators: Iterable[str]) -> list[str]:
    """The keys of the masks that cover a column: its own, and those of the objects that it was flattened from."""
    paths = {field, f"{field}."}
    for parts in map(field.split, separators):
        paths |= {".".join(parts[:depth]) for depth in range(1, len(parts) + 1)} | {".".join(parts) + "."}
    return sorted(map(digest, paths))


def _plain(name: str, text: object) -> object:
    """An expression that only copies a field, as that field's name."""
    if text == "self":
        return name
    lookup = _LOOKUP.fullmatch(text) if isinstance(text, str) else None
    return lookup[2] if lookup else text
