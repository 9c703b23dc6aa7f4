"""Yields the rows of a top-level stream with those of its descendants, and at the end a report on each stream."""

from collections.abc import Iterator, Sequence
from itertools import chain

from lakehouse_kit import LakehouseStream, Message, Mode, Record, Report, Rows, Stored, naming_stream
from tap_rest_paginated.child_streams.reader import ChildReader
from tap_rest_paginated.endpoint import Endpoint
from tap_rest_paginated.pagination.result import PagingResult
from tap_rest_paginated.sources import Sources


class GroupReader:
    """Serves one read of a group. Each method takes the top-level stream's `result` so far."""

    def __init__(
        self, root: LakehouseStream, endpoint: Endpoint, children: list[ChildReader], sources: Sources, reads_all: bool
    ) -> None:
        """`root` is the top-level stream, with its `endpoint`. `reads_all` is false if a bookmark filters the rows."""
        self.endpoint, self._root, self._children, self._sources = endpoint, root, children, sources
        self._descendants = [reader for child in children for reader in child.with_descendants()]
        self._reads_all = reads_all and root.limit is None

    def rows(self, block: list[Record], result: PagingResult) -> Iterator[Message]:
        """Yield a page's descendants and then its own rows, in smaller blocks if memory is short."""
        yield Report(self._root, source_rows=result.source_rows)
        for message in chain(*(child.read(block) for child in self._children), [Rows(self._root, block)]):
            if isinstance(message, Rows) and not self._root.limit:
                self._sources.add_fields(message.stream.name, message.block)
                yield from (Rows(message.stream, part) for part in self._sources.memory.blocks(message.block))
            else:
                yield message

    def is_in_doubt(self, result: PagingResult) -> bool:
        """Whether `finish` would fail now, so that no bookmark may be saved."""
        reads = [(self.endpoint, result), *((child.endpoint, child.result) for child in self._descendants)]
        return any(endpoint.is_in_doubt(so_far, reads_all=self._reads_all) for endpoint, so_far in reads)

    def finish(
        self, result: PagingResult, remarks: Sequence[str] = (), bookmark: Stored | None = None
    ) -> Iterator[Report]:
        """Check and report each stream's read, and complete the raw pages."""
        yield self._report(self._root, self.endpoint, result, remarks)
        for child in self._descendants:
            yield self._report(child.stream, child.endpoint, child.result, child.remarks)
        # The bookmark may not pass parents whose children were cut short.
        has_capped_child = any(child.result.is_capped for child in self._descendants)
        is_partial = result.is_capped or (has_capped_child and self._root.mode is Mode.CHANGES)
        yield Report(self._root, partial=is_partial)
        self._sources.close("partial" if is_partial else "complete", bookmark)

    def _report(
        self, stream: LakehouseStream, endpoint: Endpoint, result: PagingResult, remarks: Sequence[str]
    ) -> Report:
        with naming_stream(stream.name):
            note = " ".join([*endpoint.check(result, reads_all=self._reads_all), *remarks]) or None
        if note:
            stream.logger.warning("Stream %r: %s", stream.name, note)
        return Report(stream, source_rows=result.source_rows, partial=result.is_capped, proof=result.proof, note=note)
