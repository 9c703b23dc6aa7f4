"""Prepares a connector's log: no secret in a structured field, and no noise from singer-sdk."""

import logging

from singer_sdk import metrics

from lakehouse_kit.secrets import redact

_SDK_NOISE = (
    "Parsing env var for settings config...",
    "Skipping parse of env var settings...",
    "An unhandled error occurred while syncing '%s'",  # the kit's own line follows, with the cause
)
_KIT_METRICS = (metrics.Metric.RECORD_COUNT, metrics.Metric.SYNC_DURATION)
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
    return record.msg not in _SDK_NOISE and not _repeats_metric(record)


def _repeats_metric(record: logging.LogRecord) -> bool:
    """The kit counts and times an SDK stream as it does any other, and readers add up the counts."""
    points = record.args if record.pathname == metrics.__file__ and isinstance(record.args, tuple) else ()
    return any(isinstance(point, metrics.Point) and point.metric in _KIT_METRICS for point in points)


def _redacted(value: object) -> object:
    if isinstance(value, dict):
        return {_redacted(str(name)): _redacted(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item) for item in value]
    redacted = redact(str(value))
    return value if redacted == str(value) else redacted
