"""The base stream: its author yields records, and the rest comes with it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

from singer_sdk import Stream
from singer_sdk.mapper import SameRecordTransform, StreamMap
from singer_sdk.singerlib import Metadata, MetadataMapping

from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.fields.stream_maps import REMOVING, is_removed, rules_for
from lakehouse_kit.hosts import canonical_host
from lakehouse_kit.previous import bookmarks
from lakehouse_kit.previous.feed import Feed
from lakehouse_kit.previous.sample import Sample, sample
from lakehouse_kit.previous.selection import Mask, meltano_exclusions, selected_fields, unmatched
from lakehouse_kit.protocol.blocks import Block
from lakehouse_kit.protocol.messages import Record
from lakehouse_kit.protocol.receipts import Mode, Proof
from lakehouse_kit.protocol.schema_inference import Inference, with_fields

if TYPE_CHECKING:
    from lakehouse_kit.previous.tap import LakehouseTap

BLOCK_ROWS = 1000


class LakehouseStream(Stream):
    """Implement `get_blocks`, or the SDK's `get_records`. Without a `schema`, one is inferred."""

    #: The host, and the database or hub, with no port or credential.
    origin: str | None = None
    #: The source's own count, where it has one. Set it early, and the progress lines tell the time left.
    source_rows: int | None = None
    #: Why the read is known to be whole where there is no `source_rows`. Set `Proof.NONE` if nothing said so.
    proof: Proof = Proof.END_SIGNAL
    #: Set it when the user's cap has cut the read short. The extract then closes as a trial, and saves nothing.
    partial: bool = False
    #: The kit's own cap on the rows, under `--test` and in discovery.
    limit: int | None = None
    #: Something that the audit row should say, though the run succeeds.
    note: str | None = None
    #: The stream whose `get_blocks` sends this one's rows, with `send`. They checkpoint, close and fail together.
    leader: "LakehouseStream | None" = None
    #: It runs until it is stopped. A signal then only sets `stopping`, and a return from `get_blocks` is a success.
    follows: bool = False
    #: Columns that neither the selection nor a stream map can remove.
    kept_columns: Sequence[str] = ()
    #: Where the schema is inferred: the fields that always have the given one.
    field_schemas: Mapping[str, JsonSchema] = {}
    #: Unset it, and an extract with no rows makes no table.
    lands_when_empty: bool = True
    #: It leaves out deselected fields itself, as `selected_fields` says.
    selects_fields: bool = False
    #: The kit follows the `replication_key` in the rows. Unset it to `save` a bookmark of your own.
    tracks_bookmark: bool = True
    #: For `Mode.LOG`: the columns that hold an event's position, and the log that it counts in.
    partition_column: str | None = None
    sequence_column: str | None = None
    epoch: str | None = None
    #: Also for a log, by partition: where a read with no bookmark starts, and the end that a bookmark lay past.
    starts: Mapping[str, int] = {}
    ends: Mapping[str, int] = {}
    #: And the last position that was read or passed over, so that the table knows of a partition with no rows.
    reached: Mapping[str, int] = {}

    def __init__(self, tap: "LakehouseTap[Any]", schema: JsonSchema | None = None, name: str | None = None):
        super().__init__(tap, schema, name)
        self.tap = tap
        self._declared = schema
        self._warned = set[str]()
        #: The kit's own: the fields that `selected_fields` found deselected.
        self.deselected: list[str] = []
        #: The kit's own: what discovery has learnt, and where the rows go.
        self.sampled: JsonSchema | None = None
        self.outlet: Feed | Sample | None = None
        #: The kit's own: how many records `post_process` has left out of this extract.
        self.skipped = 0

    # What a stream may override

    def get_blocks(self) -> Iterator[Block]:
        """Yield the rows a block at a time. Raise if the source cannot be read whole."""
        results = (self.post_process(record) for record in self.get_records(None))
        while block := list(islice(results, BLOCK_ROWS)):
            records = [record for record in block if record is not None]
            self.skipped += len(block) - len(records)
            yield records

    def get_records(self, context: Mapping[str, Any] | None) -> Iterable[Record]:
        raise NotImplementedError(f"{type(self).__name__} must implement get_blocks or get_records")

    @property
    def source(self) -> str:
        """The name of what is read, as the source knows it."""
        return self.name

    @property
    def source_identities(self) -> Sequence[object]:
        """What tells this source from others, as JSON values. A table takes the rows if any one is its own.

        Only digests leave the tap. It may be empty until the source has been reached, and must do no I/O.
        """
        return [[canonical_host(self.origin or ""), self.source]]

    @property
    def mode(self) -> Mode:
        return Mode.SNAPSHOT if self.replication_method == "FULL_TABLE" else Mode.CHANGES

    def next_bookmark(self, highest: bookmarks.Stored | None) -> bookmarks.Stored | None:
        """Where the next run resumes, given the replication key's highest value so far. None keeps the bookmark."""
        return highest

    # What a stream may use

    @property
    def saved(self) -> dict[str, Any]:
        """What the incoming state holds for this stream."""
        return self.tap.incoming.get(self.name, {})

    @property
    def bookmark(self) -> bookmarks.Stored | None:
        """The replication key's value to resume from. Read rows at or after it: it may have ties."""
        if self.mode is Mode.SNAPSHOT or self.saved.get("replication_key") != self.replication_key:
            return None
        value = self.saved.get("replication_key_value")
        return None if value is None else bookmarks.stored(value)

    @property
    def resumes(self) -> bool:
        """Whether the rows build on an earlier run's, so that a target with no table must refuse them."""
        return self.tap.state_is_a_runs and bool(self.saved)

    @property
    def stopping(self) -> bool:
        return self.tap.interrupts.stopping

    @property
    def is_sending(self) -> bool:
        return self.outlet is not None

    def send(self, block: Block) -> None:
        """Send rows from the leader's `get_blocks`. It does nothing if the stream is not selected."""
        if self.outlet:
            self.outlet.send(block)

    def replace_children(self, parents: Sequence[Record]) -> None:
        """Say that the rows which follow hold all children of these parents, so that the target deletes the others.

        Each parent is given by the child's columns that name it, such as `{"order_id": 7}`.
        """
        if isinstance(self.outlet, Feed) and parents:
            self.outlet.replace_children(parents)

    def save(self, **values: Any) -> None:
        """Put values into the state at the next checkpoint, or at the close. None removes one. No floats."""
        if isinstance(self.outlet, Feed):
            self.outlet.unsaved |= values

    def checkpoint(self) -> None:
        """Let the target commit all that this stream and its group have sent, and what they have saved."""
        self.tap.checkpoint(self)

    def restart(self, mode: Mode) -> None:
        """Close this extract as complete, and open another."""
        if isinstance(self.outlet, Feed):
            with self.tap.interrupts.held():
                self.tap.checkpoint(self, ending=[self.outlet])
                self.source_rows = None
                self.outlet.open(mode)
                self.tap.send_state()

    def set_schema(self, schema: JsonSchema, keys: Sequence[str] | None = None) -> None:
        """Declare the rows from here on."""
        if keys is not None:
            self.primary_keys = keys
        if (schema, keys) != (self._declared, None):
            self._declared = schema
            if isinstance(self.outlet, Feed):
                self.outlet.set_schema(schema)

    def selected_fields(self, names: Sequence[str]) -> list[str]:
        """Of the fields that the source has now, those that the user wants, also if the catalog is older."""
        removed = (name for rule in self.map_rules for name in rule if rule[name] in REMOVING)
        hidden = [*meltano_exclusions(self.name), *(name for name in removed if not name.startswith("__"))]
        for name in unmatched(hidden, names):
            self.warn_once(f"it has no field {name!r} to hide. Check that the field was not renamed.")
        mask, known = self.mask if self.tap.input_catalog else {}, set(names)
        wanted = selected_fields(self.name, mask, names)
        # Not those that are withheld only because a deselected field has gone.
        present: Mask = {crumb: chosen for crumb, chosen in mask.items() if len(crumb) == 2 and crumb[1] in known}
        self.deselected = sorted(known - selected_fields(self.name, present, names))
        return [name for name in names if name in wanted]

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.logger.warning("Stream %r: %s", self.name, message)

    @property
    def map_rules(self) -> list[dict[str, Any]]:
        """Its entries of `stream_maps`. One that removes it counts too, since its bookmark then passes unsent rows."""
        maps = self.tap.settings.stream_maps
        removal = [{"__filter__": "False"}] if is_removed(self.name, maps) else []
        return [*rules_for(self.name, maps).values(), *removal]

    # The rest serves the kit and the SDK

    @property
    def schema(self) -> JsonSchema:
        return self._declared or with_fields(self.sampled or Inference().schema(self.primary_keys), self.field_schemas)

    @property
    def infers_schema(self) -> bool:
        # A subclass may also declare its schema as a class attribute, as the SDK's streams do.
        return self._declared is None and type(self).schema is LakehouseStream.schema

    @property
    def lineage(self) -> list["LakehouseStream"]:
        """This stream, its leader, and so on to the one whose `get_blocks` runs."""
        return [self, *(self.leader.lineage if self.leader else ())]

    @property
    def metadata(self) -> MetadataMapping:
        metadata = super().metadata
        for name in () if self.tap.input_catalog else self.kept_columns:
            if ("properties", name) in metadata:
                metadata["properties", name].inclusion = Metadata.InclusionType.AUTOMATIC
        return metadata

    @property
    def stream_maps(self) -> list[StreamMap]:
        """Only the SDK's test suite asks, for the fields that discovery would list."""
        if self.infers_schema and self.sampled is None:
            leader, streams = self.lineage[-1], cast("Iterable[LakehouseStream]", self.tap.streams.values())
            sample(leader, [stream for stream in streams if stream.lineage[-1] is leader])
        return [SameRecordTransform(self.name, self.schema, self.primary_keys, flattening_options=None)]

    def get_starting_replication_key_value(self, context: Mapping[str, Any] | None) -> Any:
        return self.bookmark
