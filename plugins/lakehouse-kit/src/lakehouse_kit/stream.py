"""The base stream: its author yields records, and the rest comes with it."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import islice
from typing import TYPE_CHECKING, Any

from singer_sdk import Stream

from lakehouse_kit import bookmarks
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.extract import Extract
from lakehouse_kit.inference import Inference, nested_schema
from lakehouse_kit.maps import map_stream
from lakehouse_kit.receipts import Mode, Status
from lakehouse_kit.redaction import redact
from lakehouse_kit.selection import Selection, meltano_exclusions, without
from lakehouse_kit.settings import JsonSchema
from lakehouse_kit.writer import Record

if TYPE_CHECKING:
    from lakehouse_kit.tap import LakehouseTap

BLOCK_ROWS = 1000
_UNSAMPLED = "Discovery failed: "


class LakehouseStream(Stream):
    """Implement `get_blocks`, or the SDK's `get_records`. Without a `schema`, one is inferred."""

    #: The host, and the database or hub, with no port or credential.
    origin: str | None = None
    #: The source's own count. Set it before the last block is yielded, where the source has one.
    source_rows: int | None = None

    def __init__(self, tap: "LakehouseTap[Any]", schema: JsonSchema | None = None, name: str | None = None):
        super().__init__(tap, schema, name)
        self.tap = tap
        self._declared = schema
        self._sampled: JsonSchema | None = None

    @property
    def source(self) -> str:
        """The name of what is read, as the source knows it."""
        return self.name

    @property
    def mode(self) -> Mode:
        return Mode.SNAPSHOT if self.replication_method == "FULL_TABLE" else Mode.CHANGES

    @property
    def bookmark(self) -> bookmarks.Stored | None:
        """The replication key's value to resume from. Read rows at or after it: it may have ties."""
        saved = self.tap.state.get("bookmarks", {}).get(self.name, {})
        if self.mode is Mode.SNAPSHOT or saved.get("replication_key") != self.replication_key:
            return None
        value = saved.get("replication_key_value")
        return None if value is None else bookmarks.stored(value)

    def get_blocks(self) -> Iterator[list[Record]]:
        """Yield the records a block at a time. Raise if the source cannot be read whole."""
        results = (self.post_process(record) for record in self.get_records(None))
        records = (record for record in results if record is not None)
        while block := list(islice(records, BLOCK_ROWS)):
            yield block

    def get_records(self, context: Mapping[str, Any] | None) -> Iterable[Record]:
        raise NotImplementedError(f"{type(self).__name__} must implement get_blocks or get_records")

    def get_starting_replication_key_value(self, context: Mapping[str, Any] | None) -> Any:
        return self.bookmark

    @property
    def schema(self) -> JsonSchema:
        return self._declared or self._sampled or Inference().schema(self.primary_keys)

    @property
    def infers_schema(self) -> bool:
        # A subclass may also declare its schema as a class attribute, as the SDK's streams do.
        return self._declared is None and type(self).schema is LakehouseStream.schema

    def sample(self) -> None:
        """Learn the fields of the first records, so that the catalog can list them."""
        first = next(filter(None, self.get_blocks()), [])
        self._sampled = nested_schema(first, self.primary_keys)

    def mark_unsampled(self, reason: str) -> None:
        """Put a failed `sample` into the catalog, for the run to report."""
        self._sampled = self.schema | {"description": _UNSAMPLED + reason}

    def open(self) -> Extract:
        """Put the opening receipt into the state. It does no source I/O."""
        schema = self.schema if self.infers_schema else Selection.from_mask(self.mask).apply_to_schema(self.schema)
        return Extract(
            self.tap.singer_state,
            map_stream(self.tap.settings, self.name, schema, self.primary_keys),
            mode=self.mode,
            source=redact(self.source),
            origin=self.origin,
            infer=self.infers_schema,
        )

    def run(self, extract: Extract, limit: int | None = None) -> None:
        """Send the stream, or a trial of `limit` records, and close its extract."""
        self._refuse_unsampled_catalog()
        started, bookmark, read = datetime.now(UTC), self.bookmark, 0
        selection, withheld = Selection.from_mask(self.mask), set[str]()
        excluded = meltano_exclusions(self.name) if self.infers_schema else []
        key = self.replication_key if self.mode is Mode.CHANGES and limit is None else None
        for block in self.get_blocks():
            block = block if limit is None else block[: limit - read]
            read += len(block)
            if key:
                bookmark = bookmarks.advance(bookmark, (record.get(key) for record in block), started)
            if selection.narrows:
                withheld |= selection.unknown(block)
                block = list(map(selection.apply, block))
            if excluded:
                block = [without(record, excluded, [*self.primary_keys, key or ""]) for record in block]
            with self.tap.interrupts.held():
                extract.send(block)
                if key and self.is_sorted:
                    self._checkpoint(extract, Status.RUNNING, bookmark)
            if read == limit:
                break
        with self.tap.interrupts.held():
            extract.describe()
            self._checkpoint(extract, Status.COMPLETE if limit is None else Status.PARTIAL, bookmark)
        if withheld:
            self.logger.warning(
                "Withheld %s: the catalog deselects other fields and does not list these.", sorted(withheld)
            )
        self.logger.info("Stream %r: read %s records.", self.name, f"{read:,}")

    def _checkpoint(self, extract: Extract, status: Status, bookmark: bookmarks.Stored | None) -> None:
        if bookmark is not None:
            saved = self.tap.singer_state["bookmarks"].setdefault(self.name, {})
            saved.update(replication_key=self.replication_key, replication_key_value=bookmark)
        extract.note(status, source_rows=self.source_rows)
        self.tap.send_state()

    def _refuse_unsampled_catalog(self) -> None:
        # Such a catalog lists no fields, so running on would send the ones that the user deselects.
        description = self.effective_schema.get("description", "")
        if description.startswith(_UNSAMPLED):
            reason = description.removeprefix(_UNSAMPLED)
            raise ConnectorError(f"{reason} (Seen in discovery: refresh a cached catalog once it is mended.)")
