"""The target's settings."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from lakehouse_kit.config.settings import SENSITIVE, CommonSettings, Positive, Seconds, rejoin_streams

LoadMethod = Literal["append-only", "upsert", "overwrite"]
Name = Annotated[str, Meta(min_length=1)]
StorageOptions = Annotated[dict[str, str | bool | int | None], SENSITIVE]


class StreamSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What is unset here comes from a pattern that matches the stream."""

    table: Name | None = None
    file: Name | None = None
    load_method: LoadMethod | None = None
    key_properties: list[str] | None = None
    partition_by: list[str] | None = None
    escape_formulas: bool | None = None  # true if unset
    # Each of these lifts one refusal.
    allow_shrink: bool | None = None
    allow_new_source: bool | None = None
    allow_filtered: bool | None = None
    allow_gap: bool | None = None
    receipt_from: Name | None = None


class TargetSettings(CommonSettings, frozen=True, kw_only=True):
    uri: Annotated[Name, Meta(description="A folder, or an abfss://, az:// or s3:// address")] = "./lakehouse"
    storage_options: Annotated[StorageOptions, Meta(description="Credentials and endpoint of the store")] = {}
    default_target_schema: Annotated[
        str | None, Meta(description="The folder under Tables/; dbo if OneLake has it")
    ] = None
    load_method: Annotated[LoadMethod | None, Meta(description="How to load; automatic if unset")] = None
    streams: Annotated[dict[str, StreamSettings], Meta(description="Settings by stream name or pattern")] = {}
    on_invalid: Annotated[Literal["fail", "quarantine"], Meta(description="What an invalid record does")] = "fail"
    validate_records: Annotated[bool, Meta(description="If false, a wrong type widens its column")] = True
    max_commit_interval: Annotated[Seconds, Meta(description="Seconds from a checkpoint to its commit")] = 5
    batch_size_rows: Annotated[Positive | None, Meta(description="Commit at a checkpoint after so many rows")] = None
    add_record_metadata: Annotated[bool, Meta(description="Add the _sdc_* columns")] = False
    hard_delete: Annotated[bool, Meta(description="If false, deleted rows stay, with _sdc_deleted_at")] = True
    process_activate_version_messages: Annotated[bool, Meta(description="Honour ACTIVATE_VERSION")] = True
    delete_batch_files: Annotated[bool, Meta(description="Delete BATCH files once committed")] = False
    batch_storage_options: Annotated[StorageOptions, Meta(description="The sign-in for remote BATCH files")] = {}

    def __post_init__(self) -> None:
        for key, stream in self.streams.items():
            if stream.receipt_from and "*" in key:
                raise ValueError(f"receipt_from is for one stream, but {key!r} is a pattern. Give it the stream's name")

    @classmethod
    def prepare(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config | {"streams": rejoin_streams(config.get("streams"))}

    def of(self, stream: str) -> StreamSettings:
        """Return each setting from the stream's own entry, or else the longest matching pattern, or the top level."""
        keys = sorted((key for key in self.streams if _matches(key, stream)), key=lambda key: (key == stream, len(key)))
        entries = (msgspec.structs.asdict(self.streams[key]).items() for key in keys)
        found = {name: value for entry in entries for name, value in entry if value is not None}
        return StreamSettings(**{"load_method": self.load_method, **found})

    def unused_streams(self, streams: Collection[str]) -> list[str]:
        """The keys of `streams` that match none of these."""
        return [key for key in self.streams if not any(_matches(key, stream) for stream in streams)]


def _matches(key: str, stream: str) -> bool:
    return key == stream or fnmatchcase(stream, key)
