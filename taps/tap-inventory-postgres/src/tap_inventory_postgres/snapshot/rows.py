"""Reads typed rows, on the tap's own connection or on a worker's."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from lakehouse_kit import ConnectorError, ErrorKind, SchemaChangedError
from tap_inventory_postgres.catalog import keys
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.connection.session import Session, literal
from tap_inventory_postgres.settings import TapSettings
from tap_inventory_postgres.snapshot.copy import copy
from tap_inventory_postgres.snapshot.ranges import Scan
from tap_inventory_postgres.types.columns import Converter

READ_ONLY_SNAPSHOT = "ISOLATION LEVEL REPEATABLE READ READ ONLY"
# With any other plan, such as a parallel sequential scan, each shard would read the whole table.
_RANGE_SCANS = "SET LOCAL enable_tidscan = on; SET LOCAL max_parallel_workers_per_gather = 0"

#: Each batch, and whether it has widened a column.
Batches = Generator[tuple[pa.RecordBatch, bool], None, None]


class RowReader:
    """Reads one stream's rows, and adds up the counts with which the server ends each COPY."""

    def __init__(self, converter: Converter, numeric_keys: Sequence[str]) -> None:
        self.converter, self._numeric_keys = converter, numeric_keys
        self.server_count = 0

    def copy(self, session: Session, source: str) -> Batches:
        with closing(copy(session, source, self.converter.csv_types)) as blocks:
            for texts in self._counting(blocks):
                batch, has_widened = self.converter.convert(texts)
                keys.check_block(self._numeric_keys, batch)
                yield batch, has_widened

    def scan(self, session: Session, scans: Sequence[Scan]) -> Batches:
        """Read a shard."""
        session.execute(_RANGE_SCANS)
        for scan in scans:
            yield from self.copy(session, scan.source)
            # No lock keeps two schemas from swapping their names.
            if session.value(f"SELECT to_regclass({literal(scan.table)})::oid") != scan.oid:
                raise ConnectorError(
                    f"{scan.table} was replaced while it was read.", "Run again.", kind=ErrorKind.SOURCE_UNAVAILABLE
                )

    def _counting(self, blocks: Generator[list[pa.Array], None, int]) -> Generator[list[pa.Array], None, None]:
        self.server_count += yield from blocks


@dataclass(frozen=True)
class ExportedSnapshot:
    """What a worker needs in order to see the same rows as the tap."""

    name: str
    server_start: str  # tells the tap's server from another one behind the same address
    application: str  # by which the tap can end its workers' queries


def read_shard(
    settings: TapSettings, snapshot: ExportedSnapshot, reader: RowReader, scans: Sequence[Scan]
) -> Generator[pa.RecordBatch, None, int]:
    """This runs in a worker, on a connection that lasts as long as the shard."""
    with closing(SessionFactory(settings)) as sessions:
        session, reader.server_count = sessions.session(), 0
        if session.is_pooled or session.server_start != snapshot.server_start:
            raise ConnectorError("its connection led to another server than the tap's.")
        session.begin(READ_ONLY_SNAPSHOT)
        # The tap holds each lock already, so a worker can only be queued behind a statement, such as ALTER TABLE, that
        # waits for the tap. The server cannot see that deadlock.
        session.execute(
            f"SET TRANSACTION SNAPSHOT {literal(snapshot.name)}; SET LOCAL lock_timeout = '100ms'; "
            f"SET LOCAL application_name = {literal(snapshot.application)}"
        )
        with closing(reader.scan(session, scans)) as batches:
            for batch, has_widened in batches:
                if has_widened:
                    raise SchemaChangedError
                yield batch
        session.execute("ROLLBACK")
        return reader.server_count
