"""Works out which stream a receipt counts, when a mapper plugin stands between the tap and the target.

A mapper renames, copies, filters and drops streams, but passes their receipts on unchanged. It keeps the order of the
messages, so a closing receipt that arrives still shows that the mapper has passed on all that came before it.
"""

import json
import os
from collections.abc import Collection, Mapping
from typing import Any

from lakehouse_kit import ConnectorError, ErrorKind
from lakehouse_kit.config.settings import CommonSettings
from lakehouse_kit.fields.stream_maps import map_stream
from lakehouse_kit.protocol.receipts import Receipt
from target_lakehouse_delta.remedies import stream_setting
from target_lakehouse_delta.settings import TargetSettings

_ROUTING_OPTIONS = ("__alias__", "__source__", "__filter__")


class Routes:
    """Maps each of the tap's streams to the streams that its rows arrive in."""

    def __init__(self, settings: TargetSettings) -> None:
        self._settings = settings
        self._stream_maps = _meltano_stream_maps()
        self._outputs: dict[str, dict[str, bool]] = {}  # by the tap's stream: whether each output is filtered

    def outputs(self, source: str) -> dict[str, bool]:
        """Return the streams that the mapper is known to make of `source`, each with whether it has a filter."""
        if source not in self._outputs:
            self._outputs[source] = _mapped(self._stream_maps, source)
        return self._outputs[source]

    def expected(self, source: str) -> list[str]:
        """Return the streams that must arrive. The user's `receipt_from` overrides what the mapper's config says."""
        entries = self._settings.streams
        return [name for name in entries if entries[name].receipt_from == source] or list(self.outputs(source))

    def may_filter(self, source: str, name: str) -> bool:
        outputs = self.outputs(source)
        return bool(self._settings.of(name).allow_filtered) or outputs.get(name, any(outputs.values()))


def _meltano_stream_maps() -> dict[str, Any]:
    """Return the stream maps of the mapping that Meltano runs, with only the options that route rows.

    Of several mappings in one run, Meltano names only the first.
    """
    mappings = json.loads(os.environ.get("MELTANO_MAP__MAPPINGS") or "[]")
    name = os.environ.get("MELTANO_MAP__MAPPING_NAME")
    config = next((mapping.get("config") or {} for mapping in mappings if mapping.get("name") == name), {})
    maps = config.get("stream_maps")
    return {
        stream: {key: rule[key] for key in _ROUTING_OPTIONS if key in rule} if isinstance(rule, dict) else rule
        for stream, rule in (maps.items() if isinstance(maps, dict) else ())
    }


def _mapped(stream_maps: dict[str, Any], source: str) -> dict[str, bool]:
    try:
        streams = map_stream(CommonSettings(stream_maps=stream_maps), source, {"properties": {}}, ())
    except ConnectorError:  # they are another program's rules, so the receipts' counts have to decide
        return {source: False}
    return {stream.name: "__filter__" in stream.rule for stream in streams}


def no_receipt_error(name: str, rows: int, receipts: Mapping[str, Receipt], arrived: Collection[str]) -> ConnectorError:
    """Describe a stream that has brought `rows` and has no receipt, and name the likeliest origin.

    `receipts` has the latest one of each of the tap's streams, and `arrived` those that came under their own names.
    """

    def distance(source: str) -> tuple[bool, ...]:
        sent = receipts[source].rows or 0
        return sent < rows, source in arrived, sent != rows

    nearest = min(map(distance, receipts))
    source, *others = (source for source in receipts if distance(source) == nearest)
    filters = {"allow_filtered": True} if rows < (receipts[source].rows or 0) else {}
    line = stream_setting(name, receipt_from=source, **filters)
    doubt = f" It could also come from {', '.join(map(repr, others[:5]))}." if others else ""
    return ConnectorError(
        f"it has no receipt, though others in the pipe have, so a mapper has renamed or copied it.{doubt}",
        f"If it comes from {source!r}, add this to the target's config: {line}",
        kind=ErrorKind.CONFIGURATION,
    )
