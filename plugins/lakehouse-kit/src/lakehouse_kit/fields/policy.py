"""The field policy of a stream: which of its fields may land, and in what form."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lakehouse_kit.config.meltano import SelectRules
from lakehouse_kit.config.settings import CommonSettings, JsonSchema
from lakehouse_kit.errors import ConnectorError, ErrorKind
from lakehouse_kit.fields import masks, stream_maps
from lakehouse_kit.fields.overrides import SchemaOverrides
from lakehouse_kit.fields.parent_columns import map_parents
from lakehouse_kit.fields.selection import FieldPath, Selection
from lakehouse_kit.fields.stream_maps import REMOVING, MappedStream, Rule, field_rules
from lakehouse_kit.protocol.blocks import Block, as_records
from lakehouse_kit.protocol.messages import Record

_REMOVE_ALL_ROWS = {"__filter__": "False"}


@dataclass(frozen=True, kw_only=True)
class FieldPolicy:
    """Joins the catalog, Meltano's `select` and the stream maps. Rows are selected, converted, and then mapped."""

    stream: str
    settings: CommonSettings
    catalog: Mapping[FieldPath, bool]  # each field that the catalog lists, and whether it is selected
    rules: SelectRules  # Meltano's `select`
    infers_schema: bool = False
    primary_keys: Sequence[str] = ()
    replication_key: str | None = None
    kept_columns: Sequence[str] = ()
    source_fields: Sequence[str] | None = None  # all that the source has now, if the stream knows
    overrides: SchemaOverrides = field(default_factory=SchemaOverrides)

    # For streams

    def select(self, source_fields: Sequence[str]) -> list[str]:
        """Of the fields that the source has now, those to read. The catalog may be older than the source."""
        policy = replace(self, source_fields=source_fields)
        spellings = {name.casefold(): name for name in source_fields}
        for name in policy.unknown_fields:
            if meant := spellings.get(name.casefold()):
                raise ConnectorError(
                    f"select or stream_maps hides {name!r}, but the field is {meant!r}.",
                    "Match its case.",
                    kind=ErrorKind.CONFIGURATION,
                )
        return list(filter(policy.selection.keeps, source_fields))

    @cached_property
    def map_rules(self) -> list[Rule]:
        """The stream's entries of `stream_maps`. A null entry comes as a filter that passes no row."""
        rules = list(stream_maps.rules_for(self.stream, self.settings.stream_maps).values())
        return [*rules, _REMOVE_ALL_ROWS] if stream_maps.is_removed(self.stream, self.settings.stream_maps) else rules

    @property
    def assigned_fields(self) -> list[str]:
        """The fields that a stream map sets. That masks one which the source sends, and otherwise adds a column."""
        return [name for name, text in field_rules(self.map_rules) if text not in (*REMOVING, name, "self")]

    def describe_removals(self) -> Iterator[str]:
        """Each thing that the user keeps out of the table, as a phrase for a message."""
        for name in (*map(".".join, self._deselected), *self.rules.excluded):
            yield f"the field {name!r}, which is deselected"
        for rule in self.map_rules:
            if rule == _REMOVE_ALL_ROWS:
                yield "the whole stream, which stream_maps removes"
            for name in (name for name, expression in rule.items() if expression in REMOVING):
                if name == "__else__":
                    yield "the other fields, which stream_maps removes"
                elif not (name.startswith("__") or name in rule.values()):  # else it is only renamed
                    yield f"the field {name!r}, which stream_maps removes"

    def may_hide_fields(self, *, other_than: Collection[str]) -> bool:
        """Whether the user may be dropping or masking any field but these."""
        deselected = [path[0] for path in self._deselected]
        named = [*deselected, *self.rules.excluded, *(name for name, _ in field_rules(self.map_rules))]
        return any(name not in other_than for name in named) or any("__else__" in rule for rule in self.map_rules)

    # For the kit

    def declared(self, primary_keys: Sequence[str] | None, source_fields: Sequence[str] | None) -> "FieldPolicy":
        """The policy after a `Schema` message, in which None keeps a value."""
        return replace(
            self,
            primary_keys=self.primary_keys if primary_keys is None else primary_keys,
            source_fields=self.source_fields if source_fields is None else source_fields,
        )

    @cached_property
    def selection(self) -> Selection:
        # The kit reads the replication key before it selects, so a catalog may deselect a key. A stream that selects
        # its own fields has to read its keys, and sends them.
        keys = filter(None, (*self.primary_keys, self.replication_key))
        sent_keys = (key for key in keys if self.source_fields or self.catalog.get((key,), True))
        return Selection(
            self.catalog,
            self.rules,
            required=[*sent_keys, *self.kept_columns],
            source_fields=self.source_fields or (),
            overrules_catalog=self.infers_schema,  # an inferred catalog is only a sample
        )

    @property
    def unknown_fields(self) -> list[str]:
        """The names that the user hides, though the source is known to have no such field."""
        hidden = [*self.rules.excluded, *(name for name, text in field_rules(self.map_rules) if text in REMOVING)]
        plain_names = (name for name in hidden if not set(name) & set("*?[.") and name not in self.kept_columns)
        return [name for name in plain_names if self.source_fields is not None and name not in self.source_fields]

    @property
    def override_warnings(self) -> list[str]:
        """A sentence for each override that a stream map keeps from describing its column."""
        names = (name for name in self.assigned_fields if name in self.overrides.expected)
        return [f"stream_maps sets {name!r}, so its schema override only converts the map's input." for name in names]

    def apply(self, block: Block) -> tuple[Block, set[str]]:
        """Return the block's selected fields in their overridden types, and the new fields that were withheld."""
        block, withheld = self._select_from(block)
        return self.overrides.apply(block) if self.overrides.given else block, withheld

    def _select_from(self, block: Block) -> tuple[Block, set[str]]:
        selection = self.selection
        if selection.keeps_all():
            return block, set()
        if not isinstance(block, list):
            objects = (column.name for column in block.schema if column.type.num_fields)
            if all(selection.keeps_all((name,)) for name in objects):
                names = block.schema.names
                return block.select(list(filter(selection.keeps, names))), set(filter(selection.is_withheld, names))
        records = as_records(block)
        return list(map(selection.apply, records)), set(filter(selection.is_withheld, set[str]().union(*records)))

    def mapped_streams(self, schema: JsonSchema) -> list[MappedStream]:
        """What the stream maps make of this stream, given the schema of its selected fields."""
        if self.overrides.given:
            added = filter(self.selection.keeps, self.overrides.expected) if self.source_fields is None else ()
            schema = self.overrides.apply_to_schema(schema, added, self.assigned_fields)
        return stream_maps.map_stream(self.settings, self.stream, schema, self.primary_keys, self.kept_columns)

    def mapped_selection(self, schema: JsonSchema) -> list[MappedStream]:
        """The same, given the schema of all its fields."""
        return self.mapped_streams(self.selection.apply_to_schema(schema))

    def mapped_parents(self, mapped: MappedStream, parents: Sequence[Record]) -> list[Record]:
        """The columns that name each child's parent, as they will land."""
        for column in parents[0]:
            if not self.selection.keeps(column):
                raise ConnectorError(
                    f"{column!r} names a row's parent, so without it deleted children would stay in the table.",
                    "Select it, or hash it with a stream map.",
                    stream=self.stream,
                    kind=ErrorKind.CONFIGURATION,
                )
        return map_parents(self.settings, mapped, as_records(self.overrides.apply(list(parents))))

    def masks(self, mapped: MappedStream, schema: JsonSchema | None, is_open: bool) -> dict[str, str]:
        """A receipt's `masks`. `schema` is None while the fields are inferred from records."""
        listed = {path[0]: selected for path, selected in self.catalog.items() if len(path) == 1}
        if self.source_fields is None:
            hidden = [*(name for name, selected in listed.items() if not selected), *self._overruling_patterns]
        else:
            hidden = list(filter(self.selection.is_deselected, self.source_fields))
        keys = (*self.primary_keys, *self.kept_columns, self.replication_key)
        fields = (listed if schema is None else schema.get("properties", {})).keys() - set(self.kept_columns)
        return masks.masks(mapped, fields, [name for name in hidden if name not in keys], is_open=is_open)

    @cached_property
    def nested_masks(self) -> dict[str, str]:
        """A receipt's `nested_masks`. A field inside a deselected object is covered by that object's mask."""
        paths = [".".join(path) for path in self._deselected if len(path) > 1 and self.catalog.get(path[:-1], True)]
        patterns = self.rules.excluded if self.source_fields is None else ()  # only they reach into arrays
        return masks.nested_masks([*paths, *(pattern for pattern in patterns if "." in pattern)])

    @property
    def _overruling_patterns(self) -> Sequence[str]:
        """The exclusions of `select`, where they overrule a catalog that is only a sample."""
        return self.rules.excluded if self.infers_schema else ()

    @property
    def _deselected(self) -> list[FieldPath]:
        return [path for path, selected in self.catalog.items() if not selected]
