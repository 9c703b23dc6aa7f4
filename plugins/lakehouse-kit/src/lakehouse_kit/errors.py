"""Errors as one line that is safe to log and to store."""

import logging
import re
import traceback

from lakehouse_kit.secrets import redact

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_MAX_LENGTH = 1500
_MAX_LENGTH_WITH_SQL = 1000  # leaves room for the stream's name and for what the target adds, so that neither cuts it
_SQL_IN_LOG = "(SQL that is too long to repeat here. The tap's log and `lakehouse doctor` print it whole.)"


class ConnectorError(Exception):
    """A failure that the user can act on. Its message is the stream's name, the cause and the remedy.

    `sql` ends the message with statements for the user to copy. They are never cut: half of one may still run.
    """

    def __init__(self, cause: object = "", remedy: str = "", *, stream: str | None = None, sql: str = "") -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.stream, self.sql = str(cause), remedy, stream, sql

    def __str__(self) -> str:
        prefix = "" if self.stream is None else f"Stream {self.stream!r}:"
        return " ".join(filter(None, (prefix, self.cause, self.remedy, self.sql)))


class ReportedError(ConnectorError):
    """Ends a run whose failures are already in the log."""


def one_line(text: str) -> str:
    """All of `text` on one line, redacted."""
    return " ".join(_CONTROLS.sub(" ", redact(text)).split())


def excerpt(text: str, limit: int = 200) -> str:
    """The start of `text` on one line. It is redacted before the cut, so half a secret cannot show."""
    line = one_line(text)
    return line if len(line) <= limit else f"{line[:limit]}..."


def describe(error: BaseException) -> str:
    """One redacted line for any exception, short enough to store. It has an error's SQL whole, or says where it is."""
    text = str(error) if isinstance(error, ConnectorError) else f"{type(error).__name__}: {error}"
    if not (sql := _sql_of(error)):
        return excerpt(text, _MAX_LENGTH)
    if len(line := one_line(text)) <= _MAX_LENGTH_WITH_SQL:
        return line
    return f"{excerpt(text.removesuffix(sql), _MAX_LENGTH_WITH_SQL)} {_SQL_IN_LOG}"


def report(logger: logging.Logger, error: BaseException, stream: str | None = None) -> str:
    """Log `error` as one line, with its traceback at debug level, and return the line to store.

    A structured log also gets the error's fields, under `error`.
    """
    line, prefix = describe(error), ""
    # After a failed discovery, a pattern of Meltano's `select` stands in for the streams' names.
    if stream is not None and "*" not in stream and not line.startswith("Stream "):
        prefix = f"Stream {stream!r}: "
    fields = error_fields(error) | ({"stream": stream} if prefix else {})
    logger.error("%s%s", prefix, one_line(str(error)) if _sql_of(error) else line, extra={"error": fields})
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("%s", "".join(traceback.format_exception(error)))
    return prefix + line


def error_fields(error: BaseException) -> dict[str, str | None]:
    """Return the redacted arguments of a `ConnectorError` that says the same as `error`."""
    if not isinstance(error, ConnectorError):
        return error_fields(ConnectorError(describe(error)))
    texts = {"cause": excerpt(error.cause, _MAX_LENGTH), "remedy": one_line(error.remedy), "sql": one_line(error.sql)}
    return {"stream": error.stream and redact(error.stream), **texts}


def _sql_of(error: BaseException) -> str:
    return error.sql if isinstance(error, ConnectorError) else ""
