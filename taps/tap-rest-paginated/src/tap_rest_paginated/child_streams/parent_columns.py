"""Chooses the columns that a child row takes from its parent, and those that name its set: the rows read together.

An incremental run replaces each set that it reads again. The columns must name exactly that set: any coarser ones
would have the target delete the children of parents that were not read.
"""

from collections.abc import Sequence

from lakehouse_kit import Record
from tap_rest_paginated.child_streams.call_template import CallTemplate, field_of
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.pagination.seen_rows import digest
from tap_rest_paginated.stream_settings import StreamSettings

#: Added where the copied columns do not name the set. It is a hash, since the user chose not to copy those values.
PARENT_KEY = "_parent_key"


class ParentColumns:
    """The columns of one child stream. Only under an incremental parent are its rows divided into sets."""

    def __init__(
        self, settings: StreamSettings, call: Call, parent_keys: Sequence[str] | None, parent: "ParentColumns | None"
    ) -> None:
        """`parent_keys` is None in a snapshot. `parent` is given if the parent is a child stream too."""
        request_fields = CallTemplate(call, settings).fields
        usual = {f"{settings.parent}_{field}".replace(".", "_"): field for field in request_fields}
        #: Maps each column that the child copies to the parent's field.
        self.copied = usual if settings.parent_fields is None else settings.parent_fields
        self.parent_keys = parent_keys or ()
        column_of = {field.removeprefix("$."): name for name, field in self.copied.items()}
        parent_set = parent.set_columns if parent else []
        has_one_parent = parent_keys and set(parent_keys) <= {*request_fields, *column_of}
        #: The rows are replaced along with their parents' set, so that those of a deleted parent go too. That is wrong
        #: for rows that several parents share, and unsafe under a cap, which may cut one parent's rows short.
        self.follows_parent = bool(
            parent_set and not settings.cap and (has_one_parent or set(parent_set) <= column_of.keys())
        )
        if parent_keys is None or self.follows_parent:
            self._set_fields = parent_set
        elif parent_keys and set(parent_keys) <= column_of.keys():
            self._set_fields = list(parent_keys)
        else:  # parents with the same request share their children, unless a copied key column tells them apart
            in_key = (field for field, name in column_of.items() if name in settings.primary_keys)
            self._set_fields = sorted({*request_fields, *in_key})
        self.is_hashed: bool = not set(self._set_fields) <= column_of.keys()
        self.set_columns: list[str] = [PARENT_KEY] if self.is_hashed else [column_of[one] for one in self._set_fields]

    def set_of(self, parent: Record) -> Record:
        """Return the values that name the set, if none is null. If it `follows_parent`, the parent's set gives them."""
        values = [field_of(parent, field) for field in self._set_fields]
        if None in values:
            return {}
        if self.is_hashed:
            return {PARENT_KEY: digest(list(map(urls.text, values))).hex()}
        return dict(zip(self.set_columns, values, strict=True))
