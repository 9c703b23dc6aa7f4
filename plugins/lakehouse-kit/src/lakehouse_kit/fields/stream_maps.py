"""The SDK's stream maps and flattening, applied to blocks of rows.

A block is mapped in the fastest way that can take it: as Arrow columns, by compiled expressions, or by the SDK.
"""

import copy
import dataclasses
import fnmatch
import logging
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from lakehouse_kit.config.settings import CommonSettings, JsonSchema
from lakehouse_kit.errors import ConnectorError, ErrorKind, classified_as
from lakehouse_kit.protocol.blocks import Block, as_records
from lakehouse_kit.protocol.messages import Record
from lakehouse_kit.protocol.receipts import COMMIT_COLUMNS, DELETED_AT, METADATA_PREFIX

if TYPE_CHECKING:
    from lakehouse_kit.fields.compiled_maps import CompiledMap

REMOVING = (None, "__NULL__")  # the rules that leave a field out

Transform = Callable[[Record], Record | None]
Rule = dict[str, Any]

_logger = logging.getLogger(__name__)
_sdk_lock = threading.RLock()  # the SDK's evaluator keeps the current record in an attribute


class MappedStream(Struct, frozen=True):
    """One of the streams that a source stream turns into."""

    name: str
    schema: JsonSchema
    keys: tuple[str, ...]
    computed: frozenset[str] = frozenset()  # fields set by an expression, whose type in `schema` is only a guess
    transform: Transform | None = None
    rule: Rule = {}  # its entry of stream_maps
    source_schema: JsonSchema = {}  # of the fields that the rule was applied to
    compiled: "CompiledMap | None" = None  # does what `transform` does, to a whole block

    @property
    def changes_records(self) -> bool:
        return self.transform is not None

    def apply_to_block(self, block: Block) -> Block:
        """Return the mapped rows. An Arrow batch stays one, unless only records can hold the result."""
        if self.transform is None:
            return block
        if self.compiled and not isinstance(block, list):
            from lakehouse_kit.fields.arrow_expressions import BatchRows
            from lakehouse_kit.fields.arrow_maps import map_batch
            from lakehouse_kit.protocol.arrow_json import marked_as_records

            with suppress(Exception):
                return marked_as_records(map_batch(self.compiled, BatchRows(block), self.computed))
        return self.apply(as_records(block))

    def apply(self, records: list[Record]) -> list[Record]:
        return self.apply_with_positions(records)[1]

    def apply_with_positions(self, records: list[Record]) -> tuple[Sequence[int], list[Record]]:
        """Return the positions of the records that pass the filter, and what they become."""
        if self.transform is None:
            return range(len(records)), records
        if self.compiled:
            with suppress(Exception):
                return self.compiled.apply(records)
        try:
            with _sdk_lock:
                results = {row: one for row, one in enumerate(map(self.transform, records)) if one is not None}
            return list(results), list(results.values())
        except ConnectorError:
            raise
        except Exception as error:
            # Only the type of the cause is told: its text may quote the very value that the map masks.
            cause = type(error.__cause__ or error).__name__
            raise ConnectorError(
                f"a stream map failed on a record ({cause}).",
                "Check its expressions in stream_maps, also for fields that are null or absent.",
                kind=ErrorKind.DATA_REJECTED,
            ) from None


@classified_as(ErrorKind.CONFIGURATION)
def map_stream(
    settings: CommonSettings, name: str, schema: JsonSchema, keys: Sequence[str], kept: Sequence[str] = ()
) -> list[MappedStream]:
    """What the settings make of one stream: itself by default, none if a map removes it.

    `kept` columns stay. Only a history table needs the `COMMIT_COLUMNS`, so a rule may remove those by name.
    """
    if not (settings.stream_maps or settings.flattening_enabled):
        return [MappedStream(name, schema, tuple(keys))]
    from singer_sdk.mapper import PluginMapper, RemoveRecordTransform, SameRecordTransform

    from lakehouse_kit.fields.compiled_maps import compile_map

    config: dict[str, Any] = {key: copy.deepcopy(getattr(settings, key)) for key in CommonSettings.__struct_fields__}
    rules, source, schema = rules_for(name, config["stream_maps"]), schema, copy.deepcopy(schema)
    fields = dict(schema["properties"])
    for rule in rules.values():
        for column in rule.keys() & _still_kept(kept, rule):
            raise ConnectorError(f"stream_maps sets {column!r}, which the target needs as it is.", "Use another name.")
        if "__else__" in rule and "__key_properties__" not in rule:  # the SDK wants a rule for each key
            rule.update({key: key for key in keys if key not in rule})
        # It also refuses a key that the schema lacks, and an inferred schema is not known yet.
        for key in (rule.get("__key_properties__") or ()) if schema.get("additionalProperties") is True else ():
            schema["properties"].setdefault(key, {"type": ["string", "null"]})
    computed, renamed = _assigned_fields(rules.values(), {} if settings.flattening_enabled else fields)
    try:
        mapper = PluginMapper(config, _logger)
        mapper.register_raw_stream_schema(name, schema, list(keys))
    except Exception as error:
        detail = " ".join(getattr(error, "errors", ())) or str(error)
        raise ConnectorError(f"{detail.rstrip('.')}.", "Correct stream_maps or the flattening settings.") from error
    streams, flattening = [], mapper.flattening_options
    # The SDK has the stream's own map first, which is the last that names it, and then those with a `__source__`.
    own = [None, *(key for key, rule in rules.items() if "__source__" not in rule)][-1]
    copies = [key for key, rule in rules.items() if "__source__" in rule]
    for one, pattern in zip(mapper.stream_maps[name], [own, *copies], strict=True):
        if isinstance(one, RemoveRecordTransform):
            continue
        guessed = one.transformed_schema["properties"]
        rule = {} if pattern is None else settings.stream_maps[pattern]
        staying = _still_kept(kept, rule)
        compiled = compile_map(one, {} if pattern is None else rules[pattern], staying)
        if flattening.enabled:
            checked = _refusing_clashes(one.flatten_record, flattening.separator, flattening.max_level, guessed)
            one.flatten_record = checked  # type: ignore[method-assign, assignment]
        properties = {field: renamed.get(field, guess) for field, guess in guessed.items()}
        properties |= {column: fields[column] for column in staying if column in fields}
        is_same = isinstance(one, SameRecordTransform) and not flattening.enabled
        mapped_schema = one.transformed_schema | {"properties": properties}
        mapped_keys = tuple(one.transformed_key_properties or ())
        transform = None if is_same else _keeping(one.transform, staying, compiled)
        streams.append(
            MappedStream(one.stream_alias, mapped_schema, mapped_keys, computed, transform, rule, source, compiled)
        )
    if DELETED_AT not in kept:
        return streams
    if any("__filter__" in rule for rule in rules.values()):
        raise ConnectorError(
            "a row that stops passing __filter__ would stay in the table.", "Remove the filter.", stream=name
        )
    return pass_deletes(settings, name, schema, keys, streams, [stream.keys for stream in streams])


def _still_kept(kept: Sequence[str], rule: Rule) -> list[str]:
    return [name for name in kept if not (name in COMMIT_COLUMNS and rule.get(name, name) in REMOVING)]


def _assigned_fields(rules: Iterable[Rule], fields: JsonSchema) -> tuple[frozenset[str], JsonSchema]:
    """Return the fields that an expression computes, and the schemas of those that only rename one of `fields`."""
    expressions = [(field, text) for field, text in field_rules(rules) if isinstance(text, str) and text != "__NULL__"]
    computed = frozenset(field for field, text in expressions if text not in fields)
    return computed, {field: fields[text] for field, text in expressions if field not in computed}


def field_rules(rules: Iterable[Rule]) -> list[tuple[str, Any]]:
    """Each field that the rules name, with its expression. Options such as `__filter__` are left out."""
    return [(field, text) for rule in rules for field, text in rule.items() if not field.startswith("__")]


def rules_for(stream: str, stream_maps: dict[str, Any]) -> dict[str, Rule]:
    rules = {key: rule for key, rule in stream_maps.items() if isinstance(rule, dict)}
    return {key: rule for key, rule in rules.items() if _matches(rule.get("__source__", key), stream)}


def is_removed(stream: str, stream_maps: dict[str, Any]) -> bool:
    """Whether the last map that names the stream is null, or with none, `__else__` is."""
    named = [rule for key, rule in stream_maps.items() if _matches(key, stream)]
    own = [rule for rule in named if not (isinstance(rule, dict) and "__source__" in rule)]
    return not isinstance(own[-1], dict) if own else "__else__" in stream_maps


def _matches(pattern: str, stream: str) -> bool:
    return pattern == stream or fnmatch.fnmatch(stream, pattern)


def _refusing_clashes(
    flatten: Callable[[Record], Record], separator: str, depth: int, columns: Container[str]
) -> Callable[[Record], Record]:
    """The SDK keeps one value of two that flatten to the same name. An object that is one of `columns` stays whole."""

    def names(fields: Record, prefix: str, levels: int) -> Iterator[str]:
        for name, value in fields.items():
            if levels > 0 and isinstance(value, dict) and f"{prefix}{name}" not in columns:
                yield from names(value, f"{prefix}{name}{separator}", levels - 1)
            else:
                yield f"{prefix}{name}"

    def checked(record: Record) -> Record:
        flat = flatten(record)
        for name, count in Counter(names(record, "", depth)).items():
            if count > 1 and name in flat:
                raise ConnectorError(f"two fields flatten to {name!r}.", "Set another flattening_separator.")
        return flat

    return checked


def _keeping(transform: Transform, kept: Sequence[str], compiled: "CompiledMap | None") -> Transform:
    def keeping(record: Record) -> Record | None:
        if (mapped := transform(record)) is None:
            return None
        return mapped | (
            compiled.kept_values(record) if compiled else {one: record[one] for one in kept if one in record}
        )

    return keeping if kept else transform


def pass_deletes(
    settings: CommonSettings,
    name: str,
    schema: JsonSchema,
    keys: Sequence[str],
    streams: Sequence[MappedStream],
    table_keys: Sequence[Sequence[str]],
) -> list[MappedStream]:
    """Make the `streams` that `map_stream` gave pass a delete on as a delete, whatever they do to other records.

    A delete that brings only its key meets no filter, and only the expressions that make its stream's `table_keys`.
    """
    all_keys = set(keys).union(*table_keys)

    def makes_keys(field: str) -> bool:
        return field in all_keys or (field.startswith("__") and field != "__filter__")

    @cache
    def key_maps() -> list[MappedStream]:
        rules = rules_for(name, settings.stream_maps).items()
        key_rules = {pattern: {field: rule[field] for field in rule if makes_keys(field)} for pattern, rule in rules}
        return map_stream(replace(settings, stream_maps=settings.stream_maps | key_rules), name, schema, keys)

    def transform(index: int, record: Record) -> Record | None:
        stream = streams[index]
        if not record.get(DELETED_AT):
            return next(iter(stream.apply([record])), None)
        deleted = {DELETED_AT: record[DELETED_AT]}
        metadata = {field: value for field, value in record.items() if field.startswith(METADATA_PREFIX)}
        if any(value is not None for field, value in record.items() if field not in all_keys and field not in metadata):
            return next((deleted | mapped for mapped in stream.apply([record])), None)
        (mapped,) = key_maps()[index].apply([record])
        kept = {field: value for field, value in metadata.items() if field in stream.schema["properties"]}
        return kept | {key: mapped.get(key) for key in table_keys[index]} | deleted

    def passing(index: int, stream: MappedStream) -> MappedStream:
        if not stream.rule or DELETED_AT in stream.rule:
            return stream
        declared = {field: one for field, one in schema["properties"].items() if field == DELETED_AT}
        mapped_schema = stream.schema | {"properties": stream.schema["properties"] | declared}
        compiled = stream.compiled and dataclasses.replace(stream.compiled, delete_keys=(all_keys, table_keys[index]))
        return replace(stream, schema=mapped_schema, transform=partial(transform, index), compiled=compiled)

    return [passing(index, stream) for index, stream in enumerate(streams)]


def unused_maps(settings: CommonSettings, streams: Sequence[str]) -> list[str]:
    """The streams that `stream_maps` names and that do not exist."""
    rules = {name: rule for name, rule in settings.stream_maps.items() if not name.startswith("__")}
    sources = [rule.get("__source__", name) if isinstance(rule, dict) else name for name, rule in rules.items()]
    return [source for source in sources if not any(_matches(source, stream) for stream in streams)]
