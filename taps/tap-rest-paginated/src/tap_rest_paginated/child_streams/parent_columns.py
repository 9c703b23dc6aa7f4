"""Chooses the columns that a child row takes from its parent, and those that name its set: the rows read together.

An incremental run replaces each set that it reads again. The columns must name exactly that set: any coarser ones
would have the target delete the children of parents that were not read.
"""

from collections.abc import Sequence

from lakehouse_kit import Record
from tap_rest_paginated.child_streams.call_template import field_of
from tap_rest_paginated.http import urls
from tap_rest_paginated.pagination.seen_rows import digest
from tap_rest_paginated.stream_settings import StreamSettings

#: Added where the copied columns do not name the set. It is a hash, since the user chose not to copy those values.
PARENT_KEY = "_parent_key"


def copied_fields(settings: StreamSettings, request_fields: Sequence[str]) -> dict[str, str]:
    """Map each column that the child copies to the parent's field."""
    usual = {f"{settings.parent}_{field}".replace(".", "_"): field for field in request_fields}
    return usual if settings.parent_fields is None else settings.parent_fields


class ChildSets:
    """Divides the rows of a child stream under an incremental parent into sets."""

    def __init__(
        self,
        settings: StreamSettings,
        request_fields: Sequence[str],
        parent_keys: Sequence[str],
        parent_sets: "ChildSets | None",
    ) -> None:
        """`parent_sets` is given if the parent is a child stream too."""
        self.parent_keys, copied = parent_keys, copied_fields(settings, request_fields)
        column_of = {field.removeprefix("$."): name for name, field in copied.items()}
        inherited = parent_sets.columns if parent_sets else []
        has_one_parent = bool(parent_keys) and set(parent_keys) <= {*request_fields, *column_of}
        #: The rows are replaced along with their parents' set, so that those of a deleted parent go too. That is wrong
        #: for rows that several parents share, and unsafe under a cap, which may cut one parent's rows short.
        self.follows_parent = bool(
            inherited and not settings.cap and (has_one_parent or set(inherited) <= column_of.keys())
        )
        if self.follows_parent:
            self._fields = inherited
        elif parent_keys and set(parent_keys) <= column_of.keys():
            self._fields = list(parent_keys)
        else:  # parents with the same request share their children, unless a copied key column tells them apart
            in_key = (field for field, name in column_of.items() if name in settings.primary_keys)
            self._fields = sorted({*request_fields, *in_key})
        self.is_hashed: bool = not set(self._fields) <= column_of.keys()
        self.columns: list[str] = [PARENT_KEY] if self.is_hashed else [column_of[field] for field in self._fields]

    def of(self, parent: Record) -> Record | None:
        """Return the values of the set's columns. If it `follows_parent`, the parent's own set gives the same."""
        values = [field_of(parent, field, required=False) for field in self._fields]
        if None in values:
            return None
        if self.is_hashed:
            return {PARENT_KEY: digest(list(map(urls.text, values))).hex()}
        return dict(zip(self.columns, values, strict=True))
