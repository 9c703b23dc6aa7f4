"""Decodes an event's body in the configured format, and enforces the limits on its size."""

from importlib.metadata import EntryPoint, entry_points
from itertools import islice
from typing import Any

from lakehouse_kit import ConnectorError, ErrorKind, LogStream, Record, describe, json_text, nearest
from tap_eventhub.bodies.formats import MAX_ROWS, BodyFormat, Decompressor, UndecodableError, check_nesting
from tap_eventhub.events import Event, json_safe
from tap_eventhub.settings import TapSettings

ENTRY_POINTS = "lakehouse.body_formats"
FORMATS = {
    "json": "tap_eventhub.bodies.formats:Json",
    "avro": "tap_eventhub.bodies.avro:Avro",
    "csv": "tap_eventhub.bodies.csv_bodies:Csv",
    "text": "tap_eventhub.bodies.formats:Text",
    "binary": "tap_eventhub.bodies.formats:Binary",
}
MAX_FIELDS = 1000
_GZIP_MAGIC = b"\x1f\x8b"


class BodyDecoder:
    """Turns bodies into rows that are sure to load, and counts their bytes."""

    def __init__(self, settings: TapSettings, stream: LogStream | None = None) -> None:
        """`stream` is needed for Avro events whose schemas are in a registry."""
        name = settings.body_format.strip().lower()
        if settings.records_path and name != "json" and name in FORMATS:
            raise ConnectorError(
                f"Setting 'records_path' is for json bodies, not {name}.", "Remove it.", kind=ErrorKind.CONFIGURATION
            )
        self._format = _format_named(name)(settings)
        self._megabytes = settings.max_body_mb
        self._bytes = 0
        self._registry = None
        if name == "avro" and stream:
            from tap_eventhub.bodies.avro_registry import RegistryAvro  # only then is fastavro worth importing

            self._registry = RegistryAvro(settings, stream)

    @property
    def bytes_read(self) -> int:
        """The size of all bodies so far, unpacked."""
        return self._bytes + self._format.bytes_unpacked

    def rows_of(self, event: Event) -> list[Record]:
        if self._registry and event.body and (record := self._registry.record(event)) is not None:
            self._bytes += len(event.body)
            _check([record])
            return [record]
        return self.rows(event.body, event.value)

    def rows(self, body: bytes, value: Any = None) -> list[Record]:
        """All of its rows, or an `UndecodableError`. An event with no body, such as a tombstone, is one empty row."""
        if not body:
            return [{}]
        try:
            if self._format.unpacks and body.startswith(_GZIP_MAGIC):
                body = Decompressor(self._megabytes).gunzip(body)
            self._bytes += len(body)
            decoded = self._format.decode(body) if value is None else self._format.decode_value(value, body)
            rows = list(islice(decoded, MAX_ROWS + 1))
            _check(rows)
            if not self._format.is_plain:  # a row that failed further on would stop the stream at this event for good
                rows = json_safe(rows)
                check_nesting(text := json_text(rows))
                self._bytes += len(text)
            return rows
        except (UndecodableError, ConnectorError):
            raise
        except Exception as error:  # its text may quote a value that a stream map masks
            raise UndecodableError(f"the body_format cannot read it ({type(error).__name__}).") from None


def _check(rows: list[Any]) -> None:
    if len(rows) > MAX_ROWS:
        raise UndecodableError(f"it has more than {MAX_ROWS:,} rows, which is the limit.")
    for row in rows:
        if not isinstance(row, dict):
            raise UndecodableError("it holds a value that is not an object, so it has no fields.")
    if rows and len(rows[0] if len(rows) == 1 else set().union(*rows)) > MAX_FIELDS:
        raise UndecodableError(f"it has more than {MAX_FIELDS:,} fields, which is the limit.")


def _format_named(name: str) -> type[BodyFormat]:
    known = {name: EntryPoint(name, value, ENTRY_POINTS) for name, value in FORMATS.items()}
    if name not in known:
        known = {point.name.lower(): point for point in entry_points(group=ENTRY_POINTS)} | known
    if name not in known:
        remedy = f"Did you mean {nearest(name, known)!r}?"
        raise ConnectorError(
            f"Setting 'body_format' must be one of: {', '.join(known)}.", remedy, kind=ErrorKind.CONFIGURATION
        )
    try:
        loaded = known[name].load()
    except Exception as error:
        cause = f"The body format {name!r} cannot be loaded ({describe(error)})."
        raise ConnectorError(cause, "Reinstall it.", kind=ErrorKind.CONFIGURATION) from None
    if not (isinstance(loaded, type) and issubclass(loaded, BodyFormat)):
        raise ConnectorError(
            f"The body format {name!r} is not a tap_eventhub.BodyFormat.",
            "Correct its package.",
            kind=ErrorKind.CONFIGURATION,
        )
    return loaded
