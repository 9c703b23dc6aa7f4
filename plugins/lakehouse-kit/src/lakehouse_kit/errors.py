"""Defines errors with fields, and makes of any error one line that is safe to log and to store."""

import logging
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from typing import Any

from lakehouse_kit.secrets import redact

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_MAX_LENGTH = 1500
_MAX_LENGTH_WITH_SQL = 1000  # leaves room for what the target adds, so that it does not cut the SQL
_SQL_IN_LOG = "(SQL that is too long to repeat here. The tap's log and `lakehouse doctor` print it whole.)"


class ErrorKind(StrEnum):
    """The class of a failure, for programs that decide whether to retry it and how to explain it."""

    SOURCE_UNAVAILABLE = "source_unavailable"  # it cannot be reached, is too busy, or has stopped answering
    STORAGE_UNAVAILABLE = "storage_unavailable"  # the lakehouse cannot be reached or written
    INCOMPLETE = "incomplete"  # the rows that were read are not provably all of them
    INTERRUPTED = "interrupted"  # a process of the run was stopped or killed
    ACCESS_DENIED = "access_denied"
    CONFIGURATION = "configuration"
    DATA_REJECTED = "data_rejected"  # by a check, a type or a fixed schema
    RELOAD_REQUIRED = "reload_required"  # the bookmark no longer fits, and a full refresh is the remedy

    @property
    def is_transient(self) -> bool:
        """Whether the same run may succeed later, with nothing changed."""
        return self in (self.SOURCE_UNAVAILABLE, self.STORAGE_UNAVAILABLE, self.INCOMPLETE, self.INTERRUPTED)

    @classmethod
    def parse(cls, value: object) -> "ErrorKind | None":
        """Return the kind that another process has named, or None if this release does not know it."""
        return next((kind for kind in cls if kind == value), None)


class ConnectorError(Exception):
    """A failure that the user can act on. Its message is the stream's name, the cause and the remedy.

    `sql` ends the message with statements for the user to copy. They are never cut: half of one may still run.
    `kind` is None if it is not known. A subclass may set it for all of its errors.
    """

    kind: ErrorKind | None = None

    def __init__(
        self,
        cause: object = "",
        remedy: str = "",
        *,
        stream: str | None = None,
        sql: str = "",
        kind: ErrorKind | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.stream, self.sql = str(cause), remedy, stream, sql
        self.kind = kind or self.kind

    def __str__(self) -> str:
        prefix = "" if self.stream is None else f"Stream {self.stream!r}:"
        return " ".join(filter(None, (prefix, self.cause, self.remedy, self.sql)))


class ReportedError(ConnectorError):
    """Ends a run whose failures are already in the log."""


class RelayedError(ConnectorError):
    """Repeats an error line from another process, which has already put the stream's name in it."""


class SchemaChangedError(Exception):
    """A shard's reader raises it if its rows do not fit the stream's schema, which only the tap itself can change."""


class SnapshotGoneError(Exception):
    """A shard's reader raises it if it can no longer see the rows that the tap sees. No worker is tried after that."""


@contextmanager
def naming_stream(name: str) -> Iterator[None]:
    """Name the stream in a `ConnectorError` that names none. The kit would otherwise name the top-level stream."""
    try:
        yield
    except ConnectorError as error:
        error.stream = error.stream or name
        raise


@contextmanager
def classified_as(kind: ErrorKind) -> Iterator[None]:
    """Give `kind` to a `ConnectorError` that has none. It also works as a decorator, but not on a generator."""
    try:
        yield
    except ConnectorError as error:
        error.kind = error.kind or kind
        raise


def kind_of(error: BaseException) -> ErrorKind | None:
    return error.kind if isinstance(error, ConnectorError) else None


def common_kind(errors: Iterable[BaseException]) -> ErrorKind | None:
    """Return the kind of an error that stands for all of these. One that a retry cannot mend goes first."""
    kinds = list(map(kind_of, errors))
    lasting = (kind for kind in kinds if kind and not kind.is_transient)
    return next(lasting, kinds[0] if kinds and all(kinds) else None)


def one_line(text: str) -> str:
    """Return all of `text` on one line, redacted."""
    return " ".join(_CONTROLS.sub(" ", redact(text)).split())


def excerpt(text: str, limit: int = 200) -> str:
    """Return the start of `text` on one line. It is redacted before the cut, so half a secret cannot show."""
    line = one_line(text)
    return line if len(line) <= limit else f"{line[:limit]}..."


def in_stream(error: BaseException, stream: str | None) -> ConnectorError:
    """Return `error` as a `ConnectorError` of `stream`, unless it already names one."""
    if not isinstance(error, ConnectorError):
        error = ConnectorError(f"{type(error).__name__}: {error}")
    # After a failed discovery, a pattern of Meltano's `select` stands in for the streams' names.
    if error.stream is not None or isinstance(error, RelayedError) or stream is None or "*" in stream:
        return error
    return ConnectorError(error.cause, error.remedy, stream=stream, sql=error.sql, kind=error.kind)


def describe(error: BaseException) -> str:
    """Return one redacted line that is short enough to store. It has an error's SQL whole, or says where it is."""
    error = in_stream(error, None)
    text, sql = str(error), error.sql
    if not sql or len(one_line(text)) <= _MAX_LENGTH_WITH_SQL:
        return excerpt(text, _MAX_LENGTH)
    return f"{excerpt(text.removesuffix(sql), _MAX_LENGTH_WITH_SQL)} {_SQL_IN_LOG}"


def error_fields(error: ConnectorError) -> dict[str, str | None]:
    """Return the error as redacted JSON values, for a structured log or a catalog."""
    texts = {"cause": excerpt(error.cause, _MAX_LENGTH), "remedy": one_line(error.remedy), "sql": one_line(error.sql)}
    return {"stream": error.stream, **texts, "kind": error.kind and error.kind.value}


def error_from_fields(fields: Mapping[str, Any]) -> ConnectorError:
    """Return the error that `error_fields` was given, perhaps in another release."""
    cause, remedy, kind = fields["cause"], fields["remedy"], ErrorKind.parse(fields.get("kind"))
    return ConnectorError(cause, remedy, stream=fields["stream"], sql=fields["sql"], kind=kind)


def report(logger: logging.Logger, error: BaseException, stream: str | None = None) -> str:
    """Log `error` as one line, with its fields for a structured log, and return the line to store."""
    named = in_stream(error, stream)
    logger.error("%s", one_line(str(named)) if named.sql else describe(named), extra={"error": error_fields(named)})
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("%s", "".join(traceback.format_exception(error)))
    return describe(named)
