"""Refuses to save raw pages that would hold a field which the user keeps out of the table."""

import re
from collections.abc import Collection
from typing import NoReturn

from lakehouse_kit import ConnectorError, ErrorKind, LakehouseStream, json_encoder
from tap_rest_paginated.http.calls import Response


class HiddenFields:
    """Raises at once if the stream's field policy removes a field, and from `allows` if a page has a masked one."""

    def __init__(self, stream: LakehouseStream, mapped_columns: Collection[str]) -> None:
        self._stream, fields = stream.name, stream.fields
        self._assigned = fields.assigned_fields
        if not stream.is_active:
            self._refuse("all its fields, though it is not selected and is read only for its children")
        for removal in fields.describe_removals():
            self._refuse(removal)
        for name in self._assigned:
            is_flattened = fields.settings.separator and fields.settings.separator in name
            if name in mapped_columns or is_flattened or not name.isascii():  # a search of the body could miss these
                self._refuse(f"the field {name!r}, which stream_maps masks")

    def allows(self, response: Response) -> bool:
        """Whether the response may be saved. Data that could not be decoded may hold any field."""
        if not self._assigned:
            return True
        # Only the decoded body has the names of CSV, XML, or rows that came as arrays.
        text = response.utf8 if response.body is None else json_encoder.encode(response.body)
        for name in self._assigned:
            if re.search(re.escape(json_encoder.encode(name)) + rb"\s*:", text):
                self._refuse(f"the field {name!r}, which stream_maps masks")
        return response.body is not None or response.status >= 300

    def _refuse(self, what: str) -> NoReturn:
        remedy = "Remove raw_uri, or set allow_unmasked_raw_pages: true if all who can read that folder may see it."
        raise ConnectorError(
            f"its raw pages would hold {what}.", remedy, stream=self._stream, kind=ErrorKind.CONFIGURATION
        )
