"""Checks one run's messages: their order, and each record against its schema."""

import decimal
from collections.abc import Iterator
from datetime import date, datetime
from typing import Any

import jsonschema  # type: ignore[import-untyped]
from referencing import Registry
from referencing.exceptions import Unresolvable

from lakehouse_kit.conformance.messages import Row, Schema, Unreadable, messages
from lakehouse_kit.conformance.program import Run

_FORMATS = jsonschema.FormatChecker(())
_FORMATS.checks("date-time", ValueError)(lambda value: not isinstance(value, str) or datetime.fromisoformat(value))
_FORMATS.checks("date", ValueError)(lambda value: not isinstance(value, str) or date.fromisoformat(value))
_DIGITS = decimal.Context(prec=1000)  # `multipleOf: 1e-38` divides past the usual 28


def order_problems(run: Run) -> Iterator[str]:
    described, early = set[str](), set[str]()
    for number, message in messages(run):
        if isinstance(message, Unreadable):
            yield f"Line {number} {message.reason}"
        elif isinstance(message, Schema):
            described.add(message.stream)
        elif isinstance(message, Row) and message.stream not in described and message.stream not in early:
            early.add(message.stream)
            yield f"Stream {message.stream!r}: line {number} has a row before the stream's first SCHEMA."
    with run.output.open("rb") as output:
        output.seek(-1, 2)
        if output.read() != b"\n":
            yield "The last line has no line end, so a target takes it for a crash."


def schema_problems(run: Run) -> Iterator[str]:
    """Yield each kind of fault in each field once. They name no value, as rows may be private."""
    validators: dict[str, _Validator] = {}
    reported = set[tuple[str, str]]()
    for number, message in messages(run):
        if isinstance(message, Schema):
            validators[message.stream] = _Validator(message)
            faults = validators[message.stream].own_faults
        elif isinstance(message, Row) and message.stream in validators:
            with decimal.localcontext(_DIGITS):
                faults = list(validators[message.stream].faults(message.record))
        else:
            continue
        for fault in faults:
            if (message.stream, fault) not in reported:
                reported.add((message.stream, fault))
                yield f"Stream {message.stream!r}, first on line {number}: {fault}."


class _Validator:
    def __init__(self, message: Schema) -> None:
        self._schema, self._keys = message.schema, message.key_properties or []
        self._validator = None
        self.own_faults = []
        for draft in (jsonschema.Draft4Validator, jsonschema.Draft7Validator):  # older taps write Draft 4
            try:
                draft.check_schema(self._schema)
            except jsonschema.SchemaError as error:
                self.own_faults = [f"the schema is not JSON Schema at {error.json_path}"]
            else:  # with a registry of its own, it fetches no `$ref`
                self._validator = draft(self._schema, format_checker=_FORMATS, registry=Registry())
        if self._validator:
            missing = [key for key in self._keys if key not in self._schema.get("properties", {})]
            self.own_faults = [f"the schema lacks the key {key!r}" for key in missing]

    def faults(self, record: dict[str, Any]) -> Iterator[str]:
        if not self._validator:
            return
        yield from (f"the key {key!r} is null or absent" for key in self._keys if record.get(key) is None)
        if not self._schema.keys() & {"additionalProperties", "patternProperties"}:
            for name in sorted(record.keys() - self._schema.get("properties", {}).keys()):
                yield f"the schema lacks the field {name!r}, so many targets drop it"
        try:
            for error in self._validator.iter_errors(record):
                subject = f"the field {error.path[0]!r}" if error.path else "the record"
                yield f"{subject} breaks {error.validator}: {error.validator_value}"
        except Unresolvable as error:
            yield f"the schema's $ref {error.ref!r} is not within the schema"
        except RecursionError:
            yield "the schema's $ref leads back to itself, or the record is nested too deeply"
