"""Checks one run's messages: their order, and each record against its schema."""

import decimal
from collections.abc import Iterator
from datetime import date, datetime
from typing import Any

import jsonschema  # type: ignore[import-untyped]
from referencing import Registry
from referencing.exceptions import Unresolvable

from lakehouse_kit.conformance.messages import Activation, Row, Schema, messages
from lakehouse_kit.conformance.program import Run

_FORMATS = jsonschema.FormatChecker(())
_FORMATS.checks("date-time", ValueError)(lambda value: not isinstance(value, str) or datetime.fromisoformat(value))
_FORMATS.checks("date", ValueError)(lambda value: not isinstance(value, str) or date.fromisoformat(value))
_DIGITS = decimal.Context(prec=1000)  # `multipleOf: 1e-38` divides past the usual 28


def order_problems(run: Run) -> Iterator[str]:
    seen = set[str]()
    for number, message in messages(run):
        if isinstance(message, str):
            yield f"Line {number} {message}"
        elif isinstance(message, Schema):
            seen.add(message.stream)
        elif isinstance(message, Row) and message.stream not in seen:
            seen.add(message.stream)
            yield f"Stream {message.stream!r}: line {number} has a row before the stream's first SCHEMA."
    with run.output.open("rb") as output:
        output.seek(-1, 2)
        if output.read() != b"\n":
            yield "The last line has no line end, so a target takes it for a crash."


def version_problems(run: Run) -> Iterator[str]:
    """An ACTIVATE_VERSION deletes the rows of other versions, and those with none, as in a BATCH file."""
    versions: dict[str, object] = {}  # of each stream's last row
    for number, message in messages(run):
        if isinstance(message, Row):
            versions[message.stream] = message.version
        elif isinstance(message, Schema):  # an activation that follows it opens a new version
            versions.pop(message.stream, None)
        elif isinstance(message, Activation) and versions.get(message.stream, message.version) != message.version:
            yield f"Stream {message.stream!r}: line {number} activates a version that the row before it does not have."


def schema_problems(run: Run) -> Iterator[str]:
    """Yield each kind of fault in each field once. They name no value, as rows may be private."""
    schemas: dict[str, tuple[Schema, Any]] = {}
    reported = set[tuple[str, str]]()
    for number, message in messages(run):
        if isinstance(message, Schema):
            validator, faults = _check_schema(message)
            schemas[message.stream] = message, validator
        elif isinstance(message, Row) and message.stream in schemas:
            with decimal.localcontext(_DIGITS):
                faults = list(_record_faults(message.record, *schemas[message.stream]))
        else:
            continue
        for fault in faults:
            if (message.stream, fault) not in reported:
                reported.add((message.stream, fault))
                yield f"Stream {message.stream!r}, first on line {number}: {fault}."


def _check_schema(message: Schema) -> tuple[Any, list[str]]:
    """Return a validator, unless the schema is not JSON Schema, and the schema's own faults."""
    paths = []
    for draft in (jsonschema.Draft7Validator, jsonschema.Draft4Validator):  # older taps write Draft 4
        try:
            draft.check_schema(message.schema)
        except jsonschema.SchemaError as error:
            paths.append(error.json_path)
            continue
        missing = [key for key in message.key_properties or () if key not in message.schema.get("properties", {})]
        validator = draft(message.schema, format_checker=_FORMATS, registry=Registry())  # so it fetches no `$ref`
        return validator, [f"the schema lacks the key {key!r}" for key in missing]
    return None, [f"the schema is not JSON Schema at {paths[0]}"]


def _record_faults(record: dict[str, Any], message: Schema, validator: Any) -> Iterator[str]:
    if not validator:
        return
    yield from (f"the key {key!r} is null or absent" for key in message.key_properties or () if record.get(key) is None)
    if not message.schema.keys() & {"additionalProperties", "patternProperties"}:
        for name in sorted(record.keys() - message.schema.get("properties", {}).keys()):
            yield f"the schema lacks the field {name!r}, so many targets drop it"
    try:
        for error in validator.iter_errors(record):
            subject = f"the field {error.path[0]!r}" if error.path else "the record"
            yield f"{subject} breaks {error.validator}: {error.validator_value}"
    except Unresolvable as error:
        yield f"the schema's $ref {error.ref!r} is not within the schema"
    except RecursionError:
        yield "the schema's $ref leads back to itself, or the record is nested too deeply"
