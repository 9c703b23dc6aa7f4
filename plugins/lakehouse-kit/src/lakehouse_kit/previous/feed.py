"""One selected stream during a run: its blocks are cut to the selection, counted and sent."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.fields.masks import masks, nested_masks
from lakehouse_kit.fields.parent_columns import map_parents
from lakehouse_kit.fields.stream_maps import MappedStream, map_stream
from lakehouse_kit.previous import bookmarks
from lakehouse_kit.previous.extract import Extract
from lakehouse_kit.previous.progress import Progress
from lakehouse_kit.previous.selection import Selection, meltano_exclusions, without
from lakehouse_kit.protocol.blocks import Block, as_records
from lakehouse_kit.protocol.messages import Record, json_encoder
from lakehouse_kit.protocol.receipts import Mode, Proof, Status, digest, refuse_miscount
from lakehouse_kit.secrets import redact

if TYPE_CHECKING:
    from lakehouse_kit.previous.stream import LakehouseStream


class Feed:
    def __init__(self, stream: "LakehouseStream") -> None:
        """Put the opening receipt into the state. It does no source I/O."""
        self.stream = stream
        self.unsaved: dict[str, Any] = {}
        self._selection = Selection() if stream.selects_fields else Selection.from_mask(stream.mask)
        self._selection = self._selection.keeping(stream.kept_columns)
        self._excluded = meltano_exclusions(stream.name) if stream.infers_schema else []
        self._withheld = set[str]()
        # Not those inside a deselected object, which has a mask of its own.
        inner = (crumb for crumb, chosen in stream.mask.items() if len(crumb) > 2 and not chosen)
        paths = [".".join(crumb[1::2]) for crumb in inner if stream.mask.get(crumb[:-2], True)]
        self._nested_masks = nested_masks([*paths, *(one for one in self._excluded if "." in one)])
        self._schema = None if stream.infers_schema else stream.schema
        self._started, self._highest = datetime.now(UTC), stream.bookmark
        self.open(stream.mode)

    def open(self, mode: Mode) -> None:
        tap = self.stream.tap
        self.read = self.stream.skipped = 0
        self._progress: Progress | None = None
        fixed = list(self._without_excluded(self._selection.apply(dict.fromkeys(self.stream.field_schemas))))
        self.extract = Extract(
            tap.singer_state,
            tap.stamps,
            self._mapped(),
            mode,
            tap.settings.batch_config,
            fixed if self._schema is None else None,
        )
        self._note(Status.RUNNING)

    def set_schema(self, schema: JsonSchema) -> None:
        self._schema = schema
        self.extract.remap(self._mapped())

    def send(self, block: Block) -> None:
        stream = self.stream
        self._progress = self._progress or Progress()
        block = block if stream.limit is None else block[: stream.limit - self.read]
        if not isinstance(block, list):
            self._follow_columns(block)
        if self._key and len(block):
            self._highest = bookmarks.advance(self._highest, _key_values(block, self._key), self._started)
        block = self._selected(block)
        with stream.tap.interrupts.held():
            self.extract.send(block)
            self.read += len(block)
        if line := self._progress.line(self.read, stream.source_rows):
            stream.logger.info("Stream %r: %s", stream.name, line)

    def replace_children(self, parents: Sequence[Record]) -> None:
        """Send the parents in one STATE, ahead of their children. A snapshot replaces all rows anyway."""
        if self.extract.mode is not Mode.CHANGES or self._is_trial:
            return
        selected = self._without_excluded(self._selection.apply(parents[0]))
        for column in parents[0].keys() - selected.keys():
            raise ConnectorError(
                f"{column!r} names a row's parent, so without it deleted children would stay in the table.",
                "Select it, or hash it with a stream map.",
                stream=self.stream.name,
            )
        tap = self.stream.tap
        with tap.interrupts.held():
            self.extract.flush(describe=False)
            self._note(Status.RUNNING)
            self.extract.add_parents(lambda mapped: map_parents(tap.settings, mapped, parents))
            tap.send_state()
            self._note(Status.RUNNING)

    def check_count(self) -> None:
        """Raise if a snapshot that is about to close differs from the source's own count."""
        if self.extract.mode is Mode.SNAPSHOT and not self._is_trial:
            try:
                refuse_miscount(self.stream.source_rows, self.read + self.stream.skipped)
            except ConnectorError as error:
                raise ConnectorError(f"{error}", stream=self.stream.name) from None

    def checkpoint(self, *, closing: bool = False) -> None:
        """Put the counts and the bookmark into the state."""
        stream, is_trial = self.stream, self._is_trial
        if self._key and (closing or stream.is_sorted) and (value := stream.next_bookmark(self._highest)) is not None:
            self.unsaved |= {"replication_key": self._key, "replication_key_value": bookmarks.stored(value)}
        if self.unsaved and not is_trial:
            marks = stream.tap.singer_state["bookmarks"]
            merged = marks.get(stream.name, {}) | self.unsaved
            marks[stream.name] = {name: value for name, value in merged.items() if value is not None}
            self.unsaved = {}
        if not is_trial:
            self.extract.stamp(closing=closing)
        if closing:
            self._note(Status.PARTIAL if is_trial else Status.COMPLETE, proof=self._proof)
        else:
            self._note(Status.RUNNING)
        if closing and self._withheld:
            stream.logger.warning(
                "Withheld %s: the catalog deselects other fields and does not list these.", sorted(self._withheld)
            )
        if closing:
            stream.logger.info("Stream %r: read %s records.", stream.name, f"{self.read:,}")

    def fail(self, reason: str) -> None:
        if self.extract.is_open:
            self._note(Status.FAILED, source_rows=None, error=reason)

    @property
    def _is_trial(self) -> bool:
        return self.stream.limit is not None or any(one.partial for one in self.stream.lineage)

    @property
    def _proof(self) -> Proof:
        """A child stream's count covers only the parents that were read, so it proves no more than theirs."""
        stream = self.stream
        if self._is_trial or any(one.proof is Proof.NONE and one.source_rows is None for one in stream.lineage[1:]):
            return Proof.NONE
        return Proof.SOURCE_COUNT if stream.source_rows == self.read + stream.skipped else stream.proof

    @property
    def _key(self) -> str | None:
        """The replication key, if the kit is to follow it."""
        stream = self.stream
        return stream.replication_key if stream.tracks_bookmark and self.extract.mode is Mode.CHANGES else None

    def _mapped(self) -> list[MappedStream]:
        stream = self.stream
        schema = stream.schema if self._schema is None else self._selection.apply_to_schema(self._schema)
        return map_stream(stream.tap.settings, stream.name, schema, stream.primary_keys, stream.kept_columns)

    def _follow_columns(self, batch: Any) -> None:
        from lakehouse_kit.protocol import arrow_json

        schema = self._schema or {"type": "object", "properties": {}}
        if self.stream.infers_schema:
            found = arrow_json.json_schema(batch.schema)["properties"]
            hidden = found.keys() - self._without_excluded(found).keys()
            schema = schema | {"properties": {name: found[name] for name in found if name not in hidden}}
        if (schema := arrow_json.admitting_non_finite(schema, batch)) != self._schema:
            self.set_schema(schema)

    def _selected(self, block: Block) -> Block:
        selection = self._selection
        if not (selection.narrows or self._excluded):
            return block
        if not isinstance(block, list) and not selection.inner and not self._excluded:
            fields = dict.fromkeys(block.schema.names)
            self._withheld |= selection.unknown([fields])
            return block.select(list(selection.apply(fields)))
        records = as_records(block)
        if selection.narrows:
            self._withheld |= selection.unknown(records)
            records = list(map(selection.apply, records))
        return list(map(self._without_excluded, records)) if self._excluded else records

    def _without_excluded(self, fields: dict[str, Any]) -> dict[str, Any]:
        stream = self.stream
        return without(
            fields, self._excluded, [*stream.primary_keys, *stream.kept_columns, stream.replication_key or ""]
        )

    def _note(self, status: Status, **facts: Any) -> None:
        stream = self.stream
        known = {
            "source": redact(stream.source),
            "source_ids": [digest(json_encoder.encode(one).decode()) for one in stream.source_identities],
            "filtered": stream.skipped,
            "nested_masks": self._nested_masks,
            "separator": stream.tap.settings.separator,
            "resumes": self.extract.mode is not Mode.SNAPSHOT and stream.resumes,
            "starts": dict(stream.starts),
            "ends": dict(stream.ends),
            "reached": dict(stream.reached),
            "note": stream.note and redact(stream.note),
            **{name: getattr(stream, name) for name in _RECEIPT_FACTS},
        }
        self.extract.note(status, self._masks, **known | facts)

    def _masks(self, mapped: MappedStream) -> dict[str, str]:
        stream = self.stream
        listed = {crumb[1]: chosen for crumb, chosen in stream.mask.items() if len(crumb) == 2}
        hidden = [*(name for name in listed if not listed[name]), *self._excluded]
        always = (*stream.primary_keys, *stream.kept_columns, stream.replication_key)
        deselected = [name for name in (stream.deselected if stream.selects_fields else hidden) if name not in always]
        fields = listed if self._schema is None else self._schema.get("properties", {})
        return masks(mapped, fields.keys() - set(stream.kept_columns), deselected, is_open=stream.infers_schema)


_RECEIPT_FACTS = ("origin", "source_rows", "partition_column", "sequence_column", "epoch")


def _key_values(block: Block, key: str) -> list[object]:
    if isinstance(block, list):
        return [record.get(key) for record in block]
    return list(block[key].unique().to_pylist())
