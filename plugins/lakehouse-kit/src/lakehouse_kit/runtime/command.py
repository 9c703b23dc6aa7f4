"""What each connector's command does around its work: read its files, and end on one clear line."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from lakehouse_kit.errors import ConnectorError, ErrorKind, ReportedError, classified_as, report
from lakehouse_kit.protocol.messages import TargetGoneError
from lakehouse_kit.protocol.schema_inference import decode_json
from lakehouse_kit.runtime.signals import Interrupted
from lakehouse_kit.secrets import redact_logs


@contextmanager
def one_line_errors(logger: logging.Logger) -> Iterator[None]:
    """Redact the log, and turn any error into one line and a non-zero exit."""
    redact_logs()
    try:
        yield
    except Interrupted as stop:
        report(logger, stop.as_error())
        sys.exit(stop.exit_code)
    except Exception as error:
        if not isinstance(error, ReportedError):
            report(logger, error)
        if isinstance(error, TargetGoneError):  # or Python's last flush would complain again
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


class _Selected(msgspec.Struct):
    selected: bool | None = None  # the SDK would take "false" for true


class _Metadata(msgspec.Struct):
    breadcrumb: list[str]
    metadata: _Selected


class _Schema(msgspec.Struct):
    properties: dict[str, Any] | None = None


class _Entry(msgspec.Struct):
    tap_stream_id: str
    schema: _Schema = msgspec.field(default_factory=_Schema)
    metadata: list[_Metadata] = []


@classified_as(ErrorKind.CONFIGURATION)
def check_catalog(catalog: dict[str, Any]) -> None:
    try:
        msgspec.convert(catalog.get("streams"), list[_Entry])
    except msgspec.ValidationError as error:
        raise ConnectorError(
            f"The catalog's streams cannot be read ({error}).", "Correct it, or run discovery again."
        ) from None


@classified_as(ErrorKind.CONFIGURATION)
def read_json_object(path: str) -> dict[str, Any]:
    """A config, state or catalog file."""
    try:
        value = decode_json(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConnectorError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    except ValueError as error:
        raise ConnectorError(f"{path} is not JSON in UTF-8 ({error}).", "Correct the file.") from None
    if not isinstance(value, dict):
        raise ConnectorError(f"{path} must hold one JSON object.", "Correct the file.")
    return value
