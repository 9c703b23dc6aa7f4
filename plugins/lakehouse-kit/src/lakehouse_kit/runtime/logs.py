"""Prepares a connector's log: no secret in a structured field, and no noise from singer-sdk."""

import logging

from lakehouse_kit.secrets import redact

_SDK_ENVIRONMENT_LINES = ("Parsing env var for settings config...", "Skipping parse of env var settings...")
_STANDARD_FIELDS = vars(logging.LogRecord("", 0, "", 0, "", (), None)).keys()


def filter_logs() -> None:
    """Add the filter to every handler that singer-sdk has set up. A log config may give any logger its own."""
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in logger.handlers if isinstance(logger, logging.Logger) else ():
            handler.addFilter(_filter)


def _filter(record: logging.LogRecord) -> bool:
    # Structured logging prints every `extra` field, which is added after `redact_logs` has seen the record.
    for name in vars(record).keys() - _STANDARD_FIELDS:
        setattr(record, name, _redacted(getattr(record, name)))
    return record.msg not in _SDK_ENVIRONMENT_LINES


def _redacted(value: object) -> object:
    if isinstance(value, dict):
        return {_redacted(str(name)): _redacted(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item) for item in value]
    redacted = redact(str(value))
    return value if redacted == str(value) else redacted
