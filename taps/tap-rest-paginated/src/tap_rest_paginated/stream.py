"""The stream that each entry of `streams` becomes. One with no parent reads for all its descendants."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, cast
from urllib.parse import urlsplit

from lakehouse_kit import ConnectorError, Mode, Record, Stored, json_encoder, redact
from lakehouse_kit.previous.stream import LakehouseStream
from lakehouse_kit.previous.tap import LakehouseTap
from tap_rest_paginated.child_streams.parent_columns import PARENT_KEY, ChildSets
from tap_rest_paginated.child_streams.reader import Children
from tap_rest_paginated.child_streams.requests import CallTemplate
from tap_rest_paginated.endpoint import Endpoint
from tap_rest_paginated.incremental.changes import Changes
from tap_rest_paginated.incremental.watermark import Watermark, stored
from tap_rest_paginated.pagination.result import PagingResult
from tap_rest_paginated.pagination.seen_rows import digest
from tap_rest_paginated.raw_pages.manifest import Manifest
from tap_rest_paginated.source_identity import child_identity, root_identity
from tap_rest_paginated.sources import Shared, Sources
from tap_rest_paginated.stream_settings import StreamSettings

SAMPLE_PARENTS = 20  # that discovery and --test try, in search of a child

_SHAPING = (
    *("records_path", "collection_reference", "column_mappings", "parent_fields", "pagination_rules"),
    *("replication_param", "replication_template", "start_value"),
)


@dataclass(frozen=True)
class _Branch:
    """A child stream during one read."""

    stream: "RestStream"
    children: Children
    branches: list["_Branch"]

    def replace(self, sets: list[Record]) -> None:
        """Have the target replace these sets of rows, and the descendants' rows that belong to them."""
        self.stream.replace_children(sets)
        for branch in self.branches:
            branch.replace(branch.children.replace_along_with(sets))


class RestStream(LakehouseStream):
    def __init__(self, tap: LakehouseTap[Any], shared: Shared, settings: StreamSettings) -> None:
        super().__init__(tap, name=settings.name)
        self.settings = settings
        self.offspring: list[RestStream] = []
        self.primary_keys = settings.primary_keys
        self.replication_key = settings.replication_key
        self.tracks_bookmark = not (settings.replication_key or settings.parent)  # a catalog may still name one
        self.field_schemas = settings.field_schemas
        self.kept_columns = (PARENT_KEY,) if settings.parent else ()
        self.origin = urlsplit(shared.settings.base_url).hostname
        self._shared = shared
        self._reads_all = False
        self._replayed: Manifest | None = None

    @property
    def source(self) -> str:
        return (self.settings.path or "").partition("?")[0].strip("/ ") or self.name

    @property
    def source_identities(self) -> list[str]:
        """A replay has the kept run's, which is known only once its manifest has been read."""
        is_unknown = self._shared.settings.replay and not self._ancestry[-1]._replayed
        return [] if is_unknown else [self._source_id]

    @cached_property
    def _configured_id(self) -> str:
        return root_identity(self._shared.settings, self.settings)

    @property
    def _source_id(self) -> str:
        if self.leader:
            return child_identity(self._shared.settings, self.settings, self._ancestry[1]._source_id)
        return (self._replayed and self._replayed.source_id) or self._configured_id

    @property
    def mode(self) -> Mode:
        """Under an incremental parent, only the changed parents' children come."""
        return self.leader.mode if self.leader else super().mode

    @property
    def resumes(self) -> bool:
        return super().resumes and not self._ancestry[-1]._reads_all

    @property
    def _ancestry(self) -> list["RestStream"]:
        return cast("list[RestStream]", self.lineage)

    def get_blocks(self) -> Iterator[list[Record]]:
        family = self._family()
        for stream in family[1:]:
            if self.mode is Mode.CHANGES and stream.is_sending and not stream.primary_keys:
                raise ConnectorError(f"its child {stream.name!r} is upserted, so it needs a key.", "Set primary_keys.")
        bookmark, is_sample = self._resume_from(), self.limit is not None
        sources = Sources(
            self._shared, self.name, self.mode, bookmark, hides_nulls=self._hid_nulls, is_sample=is_sample
        )
        sources.source_id, self._replayed = self._configured_id, sources.replayed
        self._reads_all = sources.bookmark is None or not self.settings.replication_param
        try:
            yield from self._read(sources)
        except BaseException:
            sources.fail()
            raise

    def _read(self, sources: Sources) -> Iterator[list[Record]]:
        api = self._shared.settings
        ahead = 2 * api.max_concurrency if api.max_concurrency > 1 else 0
        endpoint = sources.endpoint(self.settings, ahead)
        branches = self._branches(sources)
        mark = Watermark(self.settings, sources.bookmark, sources.started) if self.settings.replication_key else None
        if mark:
            mark.hides_nulls = sources.hides_nulls
        reader = Changes(endpoint, mark) if mark else endpoint.pages()

        def checkpoint() -> None:
            may_be_trial = any(stream.settings.cap for stream in self._family())
            reads = [(endpoint, reader.result), *_child_reads(branches)]
            is_in_doubt = any(one.is_in_doubt(result, reads_all=self._reads_all) for one, result in reads)
            if mark and self.mode is Mode.CHANGES and not (sources.replayed or may_be_trial or is_in_doubt):
                self._save(mark.bookmark)
                self.checkpoint()

        for block in reader.blocks(checkpoint) if isinstance(reader, Changes) else reader:
            self.source_rows = reader.result.source_rows
            sources.note(self.name, block)
            self._send_children(block, branches, sources)
            yield from [block] if self.limit else self._shared.memory.blocks(block)
        remarks = reader.remarks if isinstance(reader, Changes) else []
        if isinstance(reader, Changes) and mark and mark.hides_nulls and self.mode is Mode.CHANGES:
            remarks.append(reader.hidden_nulls_remark)
        self._report(endpoint, reader.result, remarks, branches)
        sources.close("partial" if self.partial else "complete", mark.bookmark if mark else None)
        if mark and self.mode is Mode.CHANGES:
            bookmark = self._after_replay(mark, sources.replayed) if sources.replayed else mark.bookmark
            self._save(bookmark, hides_nulls=mark.hides_nulls or bool(sources.replayed and self._hid_nulls))

    # Children

    def _family(self) -> list["RestStream"]:
        """This stream, and the descendants that have to be read."""
        below = [stream for child in self.offspring for stream in child._family()]
        return [self, *below] if below or self.is_sending or not self.leader else []

    def _branches(self, sources: Sources) -> list[_Branch]:
        branches = []
        for child in filter(RestStream._family, self.offspring):
            endpoint = sources.endpoint(child.settings)
            keys = self.settings.primary_keys if self.mode is Mode.CHANGES else []
            children = Children(endpoint, self._shared.workers, keys, child._sets)
            branches.append(_Branch(child, children, child._branches(sources)))
        return branches

    @property
    def _sets(self) -> ChildSets | None:
        """For a child stream in an incremental run."""
        if not self.leader or self.mode is not Mode.CHANGES:
            return None
        parent = self._ancestry[1]
        template = CallTemplate(self._shared.settings.call_of(self.settings), self.settings)
        return ChildSets(self.settings, template.fields, parent.settings.primary_keys, parent._sets)

    def _send_children(self, parents: list[Record], branches: list[_Branch], sources: Sources) -> None:
        is_sample = self.lineage[-1].limit is not None
        for branch in branches:
            child = branch.stream
            with child._named_in_errors():
                for block in branch.children.blocks(parents[: SAMPLE_PARENTS if is_sample else None]):
                    sources.note(child.name, block.records)
                    branch.replace(block.replaced)
                    child._send_children(block.records, branch.branches, sources)
                    for records in [block.records] if is_sample else self._shared.memory.blocks(block.records):
                        child.send(records)

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        """The kit names only the stream that reads for the group."""
        try:
            yield
        except ConnectorError as error:
            if self.leader and not str(error).startswith("Stream "):
                error.stream = self.name
            raise

    def _report(self, endpoint: Endpoint, result: PagingResult, remarks: list[str], branches: list[_Branch]) -> None:
        self.source_rows = result.source_rows
        with self._named_in_errors():
            reads_all = self._ancestry[-1]._reads_all and self._ancestry[-1].limit is None
            self.note = " ".join([*endpoint.check(result, reads_all=reads_all), *remarks]) or None
        self.partial, self.proof = result.is_capped, result.proof
        if self.note:
            self.logger.warning("Stream %r: %s", self.name, self.note)
        for branch in branches:
            children = branch.children
            branch.stream._report(children.endpoint, children.result, children.remarks, branch.branches)
            # The bookmark may not pass parents whose children were cut short.
            self.partial |= branch.stream.partial and self.mode is Mode.CHANGES

    # The bookmark. Each selected stream of the family holds a copy, so one that is added later has none, and the
    # whole list is read for it.

    def _resume_from(self) -> Stored | None:
        key = self.settings.replication_key
        if not key or self.mode is not Mode.CHANGES:
            return None
        values = [stream._saved_value(key) for stream in self._family() if stream.is_sending]
        if None in values:
            return None
        mark = Watermark(self.settings, None, datetime.now(UTC))
        return stored(min(values, key=mark.position))

    @property
    def _hid_nulls(self) -> bool:
        """It holds for as long as the settings do."""
        family = [stream for stream in self._family() if stream.saved.get("hides_nulls")]
        return self.mode is Mode.CHANGES and any(stream._is_own_shape(stream.saved.get("shape")) for stream in family)

    def _saved_value(self, key: str) -> Any:
        # The shape is hashed after redaction, which can make two tenants look alike. Older state has no source_id.
        is_same_source = self.saved.get("source_id", self._source_id) == self._source_id
        if not (is_same_source and self._is_own_shape(self.saved.get("shape", self._shape))):
            self.logger.info("Stream %r: its settings have changed, so its bookmark no longer holds.", self.name)
            return None
        return self.saved.get("replication_key_value") if self.saved.get("replication_key") == key else None

    def _is_own_shape(self, saved: object) -> bool:
        """Older state may have a secret parameter in its hash, if its name was not yet taken for a secret's."""
        values = (
            str(value) for one in self._ancestry for _, value in self._shared.settings.call_of(one.settings).values()
        )
        return saved == self._shape or any(saved == self._hash_shape(value) for value in values)

    @cached_property
    def _shape(self) -> str:
        return self._hash_shape()

    def _hash_shape(self, unmasked: str | None = None) -> str:
        """A hash of what decides which rows come, and with what columns. A new secret leaves it as it is."""
        parts = [
            (self._shared.settings.call_of(one.settings), [getattr(one.settings, name) for name in _SHAPING])
            for one in self._ancestry
        ]
        added = [PARENT_KEY] if self._sets and self._sets.is_hashed else []  # stored rows get it from a full read
        text = redact(json_encoder.encode(parts).decode(), lambda secret: secret[0] if secret[0] == unmasked else "***")
        return digest([text, self.map_rules, *added]).hex()

    def _save(self, bookmark: Stored | None, *, hides_nulls: bool = False) -> None:
        key = None if bookmark is None else self.settings.replication_key
        for stream in self._family():
            stream.save(replication_key=key, replication_key_value=bookmark, shape=key and stream._shape)
            stream.save(source_id=key and stream._source_id, hides_nulls=hides_nulls or None)

    def _after_replay(self, mark: Watermark, kept: Manifest) -> Stored | None:
        """The kept run's bookmark, unless that would pass over changes that the table never got.

        It may be earlier than the present one: old rows have replaced newer ones, which the next run reads again.
        """
        present = self._resume_from()
        if kept.bookmark_before is None or (present is not None and not mark.is_before(present, kept.bookmark_before)):
            return kept.bookmark_after
        self.logger.warning(
            "Stream %r: the kept run starts at %s, after the bookmark, so the table lacks the changes in between "
            "until the next live run.",
            self.name,
            kept.bookmark_before,
        )
        return present


def _child_reads(branches: list[_Branch]) -> Iterator[tuple[Endpoint, PagingResult]]:
    for branch in branches:
        yield branch.children.endpoint, branch.children.result
        yield from _child_reads(branch.branches)
