"""A stream's saved state, with the hashes that tell whether its bookmark belongs to the present settings."""

from collections.abc import Sequence

from lakehouse_kit import StreamState, json_encoder, redact
from tap_rest_paginated.pagination.seen_rows import digest
from tap_rest_paginated.settings import TapSettings
from tap_rest_paginated.stream_settings import StreamSettings


class RestState(StreamState, frozen=True):
    shape: str | None = None
    #: The shape is hashed after redaction, which can make two tenants look alike. This tells them apart.
    source_id: str | None = None
    #: The API has records whose replication key is null, and its filter leaves them out.
    hides_nulls: bool | None = None


def shape_hash(api: TapSettings, streams: Sequence[StreamSettings], rules: list[object], in_clear: str = "") -> str:
    """Hash what decides the rows and columns of a stream and its ancestors. Only the secret `in_clear` counts."""
    parts = []
    for one in streams:
        mappings = one.records_path, one.collection_reference, one.column_mappings, one.parent_fields
        filters = one.replication_param, one.replication_template, one.start_value
        parts.append((api.call_of(one), [*mappings, one.pagination_rules, *filters]))
    text = redact(json_encoder.encode(parts).decode(), lambda secret: secret[0] if secret[0] == in_clear else "***")
    return digest([text, *rules]).hex()
