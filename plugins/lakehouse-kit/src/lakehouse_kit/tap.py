"""The base tap: the Singer command line around discovery and the sync."""

import copy
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import IO, Any, ClassVar, cast

import click
from msgspec.structs import replace
from singer_sdk import Stream, Tap
from singer_sdk.helpers._util import dump_json
from singer_sdk.helpers.capabilities import CapabilitiesEnum, PluginCapabilities, TapCapabilities
from singer_sdk.mapper import PluginMapper
from singer_sdk.plugin_base import PluginBase

from lakehouse_kit import discovery
from lakehouse_kit.batches.storage import sweep
from lakehouse_kit.cloud.key_vault import resolve_secret
from lakehouse_kit.config.meltano import is_under_meltano, meltano_streams, schema_rules, unused_exclusions
from lakehouse_kit.config.secret_references import resolve_references
from lakehouse_kit.config.settings import JsonSchema, Settings, T, nearest, parse_settings
from lakehouse_kit.errors import ConnectorError, ErrorKind, classified_as, describe, in_stream
from lakehouse_kit.fields import catalog_edits
from lakehouse_kit.fields.stream_maps import unused_maps
from lakehouse_kit.protocol.blocks import Block
from lakehouse_kit.protocol.messages import write_message
from lakehouse_kit.runtime.command import check_catalog, read_json_object
from lakehouse_kit.runtime.plugin import Plugin
from lakehouse_kit.sdk_streams import settings as sdk_settings
from lakehouse_kit.sdk_streams.mapper import filters_only
from lakehouse_kit.sdk_streams.stream import SdkStream, adapt, refuse_lost_sql_base
from lakehouse_kit.sdk_streams.sync import SdkSync, starting_state
from lakehouse_kit.state import InputState
from lakehouse_kit.stream import LakehouseStream, RunContext, group_by_root
from lakehouse_kit.sync import sync

_TEST = "lakehouse_kit.test"
_TEST_HELP = "Check that each stream can be read, without printing its rows. With --test=schema, print the schemas."


class LakehouseTap(Plugin[T], Tap):
    """Set `name` and `settings_class` or `config_jsonschema`, and return any SDK streams from `discover_streams`."""

    settings_class: type[Settings] = Settings
    #: The `config_jsonschema` that the tap declares in place of a `settings_class`.
    _declared_schema: ClassVar[JsonSchema | None] = None
    #: How many seconds ago the input catalog was written.
    catalog_age: float = 0
    capabilities: ClassVar[list[CapabilitiesEnum]] = [
        TapCapabilities.CATALOG,
        TapCapabilities.DISCOVER,
        TapCapabilities.STATE,
        PluginCapabilities.ABOUT,
        PluginCapabilities.BATCH,
        PluginCapabilities.STREAM_MAPS,
        PluginCapabilities.FLATTENING,
        PluginCapabilities.STRUCTURED_LOGGING,
    ]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        authors = (base for base in cls.__mro__ if base is cls or not issubclass(base, Plugin))
        author = next(base for base in authors if "config_jsonschema" in vars(base))
        declared = (
            cls._declared_schema if author is PluginBase else copy.deepcopy(cast("Any", author).config_jsonschema)
        )
        super().__init_subclass__(**kwargs)
        cls._declared_schema = declared if cls.settings_class is Settings else None
        if cls._declared_schema is not None:
            super(Plugin, cls).append_builtin_config(cls._declared_schema)
            cls.config_jsonschema = sdk_settings.with_kit_settings(cls._declared_schema)

    @classified_as(ErrorKind.CONFIGURATION)
    def __init__(self, **kwargs: Any) -> None:
        refuse_lost_sql_base(type(self))
        self.run_context = RunContext()
        #: The input catalog's entries as JSON, with the parts that the SDK's `input_catalog` drops.
        self.catalog_entries: list[dict[str, Any]] | None = None
        if isinstance(catalog := kwargs.get("catalog"), dict):
            rules, self.catalog_entries = schema_rules(), []
            for given in catalog.get("streams", ()):
                entry, edits = catalog_edits.read_entry(given, rules)
                self.catalog_entries.append(entry)
                self.run_context.catalog_edits[entry["tap_stream_id"]] = edits
            kwargs["catalog"] = catalog | {"streams": self.catalog_entries}
        kwargs["message_writer"] = self._sdk_sync = SdkSync()
        super().__init__(**kwargs)
        self.replace_state_writer(self._sdk_sync)

    @classmethod
    def read_settings(cls, config: Mapping[str, Any]) -> Settings:
        return parse_settings(cls.settings_class, config, resolve_secret)

    def load_config(self, config: dict[str, Any], *, raise_errors: bool) -> dict[str, Any]:
        if self._declared_schema is None:
            if self.settings_class is Settings:
                sdk_settings.refuse_undeclared(config)
            super().load_config(config, raise_errors=raise_errors)
        else:
            config = resolve_references(config, self.config_jsonschema, resolve_secret)
            self.settings = cast("T", sdk_settings.kit_settings(config))
            sdk_settings.check_config(config, self._declared_schema, raise_errors=raise_errors)
        config.pop("batch_config", None)  # an SDK stream would write its own files, and skip the stream maps
        return resolve_references(config, {"secret": True}, resolve_secret)  # SDK streams read it, not `settings`

    @cached_property
    def mapper(self) -> PluginMapper:
        return filters_only(self.streams, self.config, self.logger)

    def close(self) -> None:
        """Called when a run or a discovery is over. Override it to release what the streams share."""

    # The command line

    @classmethod
    def start(cls, arguments: dict[str, Any], **files: IO[str] | None) -> None:
        documents = {name: read_json_object(file.name) for name, file in files.items() if file}
        if catalog := files.get("catalog"):
            check_catalog(documents["catalog"])
        tap = cls._create(arguments, documents)
        if catalog:
            tap.catalog_age = time.time() - Path(catalog.name).stat().st_mtime
        actions = {"all": tap.run_connection_test, "schema": tap.write_schemas}
        actions.get(click.get_current_context().meta.get(_TEST, ""), tap.sync_all)()

    @classmethod
    def _create(cls, arguments: dict[str, Any], documents: dict[str, Any]) -> "LakehouseTap[Any]":
        """Under Meltano, wrong settings fail each stream of a run, since that is what reaches the audit log."""
        try:
            return cls(**arguments, **documents)
        except ConnectorError as error:
            if not is_under_meltano() or click.get_current_context().meta.get(_TEST) in ("all", "schema"):
                raise
            cause = f"{cls.name} could not start: {error.cause}"
            problem = ConnectorError(cause, error.remedy, stream=error.stream, kind=error.kind)
            stand_in = type(cls.__name__, (_MisconfiguredTap,), {"name": cls.name, "problem": problem})
            return cast("LakehouseTap[Any]", stand_in(config={}, **documents))

    @classmethod
    def cb_discover(cls, ctx: click.Context, param: click.Option, value: bool) -> None:
        if value:
            config = ctx.params.get("config")
            arguments = {"config": config.config, "parse_env_config": config.parse_env} if config else {}
            cls._create(arguments | {"validate_config": cls.dynamic_catalog}, {}).run_discovery()
            ctx.exit()

    @classmethod
    def cb_test(cls, ctx: click.Context, param: click.Option, value: str) -> None:
        """The SDK's would run at once, without the catalog, and print the fields that it deselects."""
        ctx.meta[_TEST] = value

    @classmethod
    def get_singer_command(cls) -> click.Command:
        command = super().get_singer_command()
        for option in command.params:
            if isinstance(option, click.Option) and "--test" in option.opts:
                option.help = _TEST_HELP
        return command

    def on_signal(self, signum: int) -> None:
        self.run_context.interrupts.receive(signum)

    def load_state(self, state: dict[str, Any]) -> None:
        self.run_context = replace(self.run_context, state=InputState.parse(state))
        super().load_state({"bookmarks": copy.deepcopy(self.run_context.state.streams)})

    # Discovery

    def run_discovery(self) -> str:
        """Meltano starts no target after a failed discovery, so there the failure waits for the run to audit it."""
        defers_errors = is_under_meltano()
        try:
            streams = self._kit_streams()
        except Exception as error:
            if not defers_errors:
                raise
            streams = [LakehouseStream(self, name=name) for name in meltano_streams() or [self.name]]
            self.replace_streams(streams)
            self._defer(in_stream(error, None), streams)
        else:
            self.sample_schemas(defers_errors=defers_errors)
        self.close()
        return super().run_discovery()

    @property
    def catalog_json_text(self) -> str:
        """The metadata says that the tap takes `ad_hoc`, and which children take their parent's bad rows."""
        catalog = self.catalog_dict
        for entry in catalog["streams"]:
            stream = self.streams.get(entry["tap_stream_id"])
            for root in (item["metadata"] for item in entry["metadata"] if not item["breadcrumb"]):
                root["supports-ad-hoc"] = True
                if isinstance(stream, LakehouseStream) and stream.parent and not stream.lands_when_empty:
                    root["dead-letter-of"] = stream.parent.name
            catalog_edits.record_discovery(entry)
        return dump_json(catalog, indent=2)

    def sample_schemas(self, *, defers_errors: bool = False) -> None:
        """Infer the schema of each stream that declares none."""
        for root, group in group_by_root(self._kit_streams()).items():
            self.run_context = replace(self.run_context, limit=discovery.SAMPLE_ROWS, active=set(group))
            try:
                self.run_context.sampled.update(discovery.sample(root, group))
            except Exception as error:
                if not defers_errors:
                    raise in_stream(error, root.name) from error
                self._defer(in_stream(error, root.name), group)

    def _defer(self, error: ConnectorError, streams: Sequence[LakehouseStream]) -> None:
        self.logger.warning("Discovery failed. %s", describe(error))
        self.run_context.sampled.update({stream.name: discovery.failed_schema(stream, error) for stream in streams})

    # The sync. The SDK marks these four as final, but its own record loop is what drops and changes values.

    def sync_all(self) -> None:  # type: ignore[misc]
        selected = [stream for stream in self.streams.values() if stream.selected]
        if not selected:
            raise ConnectorError(
                "No stream is selected.",
                "Select one in the catalog, or refresh the catalog.",
                kind=ErrorKind.CONFIGURATION,
            )
        self._sync(selected, limit=None)

    def run_connection_test(self) -> bool:  # type: ignore[misc]
        """`--test` reads a row of each stream and discards it. People paste this output into tickets and chats."""
        self.settings = replace(self.settings, batch_config=None)
        with Path(os.devnull).open("w", encoding="utf-8") as nowhere, redirect_stdout(nowhere):
            return self.run_sync_dry_run(1)

    def run_sync_dry_run(  # type: ignore[misc]
        self, dry_run_record_limit: int | None = 1, streams: Iterable[Stream] | None = None
    ) -> bool:
        given = list(self.streams.values() if streams is None else streams)
        for stream in () if self.input_catalog else given:
            if not stream.selected:
                stream.selected = True
        self._sync([stream for stream in given if stream.selected or not self.input_catalog], dry_run_record_limit)
        return True

    def write_schemas(self) -> None:  # type: ignore[misc]
        self.sample_schemas()
        for stream in self.streams.values():
            write_message("SCHEMA", stream=stream.name, schema=stream.schema, key_properties=stream.primary_keys)

    def _sync(self, selected: Sequence[Stream], limit: int | None) -> None:
        self._set_compatible_replication_methods()  # for the SDK's `ignore_parent_replication_key`
        adapted = adapt(self, self.streams.values(), self.catalog if self.input_catalog else {})
        streams = [adapted[stream.name] for stream in selected]
        if sdk_streams := [stream for stream in adapted.values() if isinstance(stream, SdkStream)]:
            self.run_context = replace(self.run_context, state=starting_state(self.run_context.state, sdk_streams))
        errors = discovery.errors_in(self.input_catalog, self.catalog_age)
        if not any(stream.name in errors for stream in streams):
            for name in unused_maps(self.settings, list(self.streams)):  # a map with a typo would mask nothing
                raise ConnectorError(
                    f"stream_maps names no stream: {name!r}.",
                    f"Did you mean {nearest(name, self.streams)!r}?",
                    kind=ErrorKind.CONFIGURATION,
                )
        for rule in unused_exclusions(self.streams):
            self.logger.warning("select has %r, which names no stream, and so hides nothing.", rule)
        errors = self._check_catalog_edits(streams) | errors
        if self.settings.batch_config:
            sweep()
        self.run_context = replace(self.run_context, limit=limit, active=set(streams))
        with closing(self):
            sync(streams, self.run_context, errors, self._sdk_sync.group)
        read = [stream.name for stream in streams if limit is None]
        for warning in catalog_edits.unused_overrides(self.run_context.catalog_edits, schema_rules(), read):
            self.logger.warning("%s", warning)
        for stream in (one for one in streams if limit is None and one.has_ignored_start_date):
            self.logger.warning("Stream %r: start_date does not apply, so it was read from its beginning.", stream.name)

    def _check_catalog_edits(self, streams: Sequence[LakehouseStream]) -> dict[str, ConnectorError]:
        """Log the edits that have no effect, and return the error of each stream that cannot run with its own."""
        if any(map(catalog_edits.is_unrecorded, self.catalog_entries or ())):
            self.logger.info("The catalog has no as-discovered metadata. To edit its schemas, run discovery again.")
        errors = {}
        for stream in streams:
            fields = stream.fields
            for warning in (*stream.catalog_edits.warnings, *fields.override_warnings):
                self.logger.warning("Stream %r: %s", stream.name, warning)
            removed = () if isinstance(stream, SdkStream) else stream.catalog_edits.removed_fields
            for name in filter(fields.selection.keeps, removed):
                warning = f"removing {name!r} from the catalog's schema does not hide it. Deselect it in the metadata."
                self.logger.warning("Stream %r: %s", stream.name, warning)
            try:
                with classified_as(ErrorKind.CONFIGURATION):
                    fields.overrides.check()
                    if not self.settings.ad_hoc:  # such a read asks every stream for FULL_TABLE
                        stream.check_catalog_edits()
            except ConnectorError as error:
                errors[stream.name] = in_stream(error, stream.name)
        return errors

    def _kit_streams(self) -> list[LakehouseStream]:
        return [stream for stream in self.streams.values() if isinstance(stream, LakehouseStream)]


class _MisconfiguredStream(LakehouseStream):
    def get_blocks(self) -> Iterator[Block]:
        raise cast("_MisconfiguredTap", self.tap).problem


class _MisconfiguredTap(LakehouseTap[Settings]):
    """Stands in for a tap whose settings cannot be read. Each of its streams fails with that problem."""

    problem: ConnectorError

    def discover_streams(self) -> list[Stream]:
        names = list(self.input_catalog or ()) or meltano_streams() or [self.name]
        return [_MisconfiguredStream(self, name=name) for name in names]
