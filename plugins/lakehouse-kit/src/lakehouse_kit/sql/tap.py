"""The tap's part: it checks the settings against the catalog, completes the catalog, and reports for `--test`."""

from collections.abc import Sequence
from typing import Any, TypeVar

from lakehouse_kit.config.meltano import meltano_streams
from lakehouse_kit.config.settings import nearest
from lakehouse_kit.errors import ConnectorError, ErrorKind, common_kind, error_fields
from lakehouse_kit.sql.settings import DatabaseSettings
from lakehouse_kit.sql.stream import DatabaseStream, stream_metadata
from lakehouse_kit.tap import LakehouseTap

D = TypeVar("D", bound=DatabaseSettings)


class DatabaseTap(LakehouseTap[D]):
    """Implement `discover_streams` and `check_prerequisites`."""

    def __init__(self, **kwargs: Any) -> None:
        self.is_test = False
        super().__init__(**kwargs)

    def check_prerequisites(self) -> tuple[list[ConnectorError], list[str] | None]:
        """Return the problems that no stream would report and, if it cannot sign in, the steps left unchecked."""
        raise NotImplementedError

    def check_named_streams(self, streams: Sequence[DatabaseStream]) -> None:
        """Raise if the settings name a stream that is not among these, which come from a catalog."""
        names = [stream.name for stream in streams]
        is_discovered = any(stream.schema["properties"] for stream in streams)
        for name in self.settings.named_streams:
            if is_discovered and name not in names:  # a filter with a typo in that name would filter nothing
                remedy = f"Did you mean {nearest(name, names)!r}? If it is new, refresh the catalog."
                cause = f"The settings name the stream {name!r}, which the catalog lacks."
                raise ConnectorError(cause, remedy, kind=ErrorKind.CONFIGURATION)

    @property
    def catalog_dict(self) -> dict[str, Any]:
        catalog = super().catalog_dict
        for entry in catalog["streams"]:
            if isinstance(stream := self.streams[entry["tap_stream_id"]], DatabaseStream):
                _complete_entry(entry, stream)
        return catalog

    def run_connection_test(self) -> bool:  # type: ignore[misc]
        """Report every failed prerequisite at once."""
        self.is_test = True
        problems, unchecked = self.check_prerequisites()
        try:
            if self.settings.dask_scheduler:
                from lakehouse_kit.shards.pool import ShardPool

                ShardPool(self.settings, 1).close()
        except ConnectorError as error:
            problems.append(error)
        for problem in problems:
            self.logger.error("%s", problem, extra={"error": error_fields(problem)})
        if unchecked is None:
            super().run_connection_test()
        if problems:
            rest = f" Not checked yet: {', '.join(unchecked)}." if unchecked else ""
            raise ConnectorError(f"{len(problems)} prerequisite(s) failed.{rest}", kind=common_kind(problems))
        return True


def named_streams(settings: DatabaseSettings) -> list[str]:
    """Return the streams that the user has named. Discovery lists each, so that a run can say why it cannot be read."""
    return [*settings.named_streams, *(name for name in meltano_streams() if not set(name) & set("*?["))]


def _complete_entry(entry: dict[str, Any], stream: DatabaseStream) -> None:
    """Add what the SDK's catalog entry leaves out, such as a decimal's precision."""
    del entry["replication_method"]  # or it would outlast a change to default_replication_method
    entry.pop("replication_key", None)
    metadata = stream_metadata(entry)
    metadata.pop("replication-key", None)
    if not (relation := stream.relation):
        return
    entry["schema"] = stream.schema
    if relation.table:
        entry |= {"table_name": relation.table, "is_view": relation.is_view}
        metadata |= {"schema-name": relation.schema, "is-view": relation.is_view}
    types = {column.name: column.sql_type for column in relation.columns}
    for item in entry["metadata"]:
        if item["breadcrumb"]:
            item["metadata"]["sql-datatype"] = types[item["breadcrumb"][1]]
