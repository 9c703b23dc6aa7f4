"""Runs the conditions of `checks.rows` on the Delta library's DataFusion.

The engine never gets a user's text as it is. It gets tokens that can only make one expression, in a session whose only
table holds the rows to check.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Self

import pyarrow as pa
from deltalake import QueryBuilder
from deltalake.exceptions import DeltaError
from msgspec import Struct

from lakehouse_kit import ConnectorError, ErrorKind, excerpt, private_folder
from target_lakehouse_delta.delta.decimal_literals import with_exact_decimals

#: The engine recurses for each term, and a full stack would end the process. Values in a list do not count.
MAX_TERMS = 500
_ROW = "row number"  # no column has a space in its name
_TOKEN = re.compile(
    r"""(?P<value>'(?:[^']|'')*'|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?!\w)|,)
    |(?P<name>"(?:[^"]|"")+"|`(?:[^`]|``)+`|\[[^\]\[\s0-9'-][^\]\[]*\])
    |(?P<word>\w+)
    |(?P<comment>--|/\*)
    |(?P<symbol><=>|<>|[<>!=]=|\|\||::|!?~\*?|[-+*/%<>=()&|^\[\]])
    |(?P<other>\S)""",
    re.VERBOSE,
)
_STARTS_QUERY = {"with", "from", "values", "table", "insert", "update", "delete", "merge"}  # after a parenthesis
_SETTINGS = {"datafusion.sql_parser.enable_ident_normalization": "false", "datafusion.execution.target_partitions": "1"}
_UNKNOWN_NAME = re.compile(r'No field named "?(.*?)"?\.(?:\s|$)')
_QUOTED_VALUES = re.compile(r"""['"].*['"]|(?<!\w)-?[0-9][0-9.]*""", re.DOTALL)
_QUOTING = "Write one SQL condition on the row, with text in single quotes and a name with spaces in double quotes."

#: Returns the column that a user means by a name, or None.
FindColumn = Callable[[str], str | None]


class UnknownColumnError(Exception):
    """A check has a name that is no column's."""

    def __init__(self, check: str, name: str) -> None:
        self.check, self.name = check, name


class Token(Struct, frozen=True):
    kind: str  # a group of `_TOKEN`
    text: str  # a quoted name has lost its quotes


class Condition(Struct, frozen=True):
    """One SQL condition, which a row fails only if it is false. Null passes, as in a CHECK constraint."""

    text: str
    tokens: list[Token]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raise unless the text stays within one expression."""
        tokens = [_token(match) for match in _TOKEN.finditer(text)]
        condition = cls(text, tokens)
        if problem := _find_problem(tokens):
            raise ConnectorError(f"the check {condition.label} {problem}.", _QUOTING)
        return condition

    @property
    def label(self) -> str:
        return f"rows ({excerpt(self.text, 150)})"

    def check_syntax(self) -> None:
        """Raise for any mistake that shows without a table."""
        try:
            self._run(QueryBuilder(_SETTINGS), "SELECT 1", lambda name: name)
        except UnknownColumnError:
            return

    def columns(self, find: FindColumn) -> list[str]:
        """List the columns that it may use. A keyword such as `date` counts if a column has that name."""
        return list(filter(None, (find(token.text) for token in self.tokens if token.kind in ("name", "word"))))

    def failing_rows(self, engine: QueryBuilder, find: FindColumn) -> pa.Array:
        return self._run(engine, f"SELECT {_quoted(_ROW)} FROM checked", find)

    def _run(self, engine: QueryBuilder, select: str, find: FindColumn) -> pa.Array:
        sql = " ".join(self._spell(token, find) for token in self.tokens)
        try:
            query = f"{select} WHERE NOT (( {sql} ))"  # with one pair, NOT could be a function
            result = engine.execute(with_exact_decimals(query, engine))
        except DeltaError as error:
            if unknown := _UNKNOWN_NAME.search(str(error)):
                raise UnknownColumnError(self.label, unknown[1]) from None
            raise ConnectorError(
                f"the check {self.label} is not valid: {_reason(str(error))}", _QUOTING, kind=ErrorKind.CONFIGURATION
            ) from None
        try:
            # The library's own iterator holds the GIL while it waits, and so could deadlock with another table's write.
            return pa.RecordBatchReader.from_stream(result).read_all()[0].combine_chunks()
        except pa.ArrowException as error:  # its text may quote a row
            raise ConnectorError(
                f"the check {self.label} cannot be computed for a row: {_reason(_QUOTED_VALUES.sub('…', str(error)))}",
                "Make it work for any value, with TRY_CAST or NULLIF, or give the column a type with column_types.",
                kind=ErrorKind.DATA_REJECTED,
            ) from None

    def _spell(self, token: Token, find: FindColumn) -> str:
        """The engine has each column's name in lower case, so it can itself tell a column from a keyword."""
        if token.kind not in ("name", "word"):
            return token.text
        column, lower = find(token.text), token.text.lower()
        if token.kind == "word" and (column is None or column.lower() == lower):
            return lower
        if column is None:
            raise UnknownColumnError(self.label, token.text)
        return _quoted(column.lower())


def find_failing_rows(
    conditions: Sequence[Condition], schema: pa.Schema, batches: Iterable[pa.RecordBatch], find: FindColumn
) -> list[pa.Array]:
    """Return the numbers of the rows that fail each condition. A batch has those after the columns of `schema`."""
    names, types = [*map(str.lower, schema.names), _ROW], [*schema.types, pa.int64()]
    with private_folder() as folder:  # the engine reads only files
        path = folder / "checked.arrow"
        try:
            with pa.ipc.new_file(str(path), pa.schema(zip(names, types, strict=True))) as writer:
                for batch in batches:
                    writer.write_batch(pa.record_batch(batch.columns, names=names))
        except OSError as error:
            cause = f"cannot hold the rows to check in {folder.parent}: {excerpt(str(error))}."
            raise ConnectorError(
                cause, "Free space there, or set TMPDIR.", kind=ErrorKind.STORAGE_UNAVAILABLE
            ) from None
        engine = QueryBuilder(_SETTINGS)
        engine.execute(f"CREATE EXTERNAL TABLE checked STORED AS ARROW LOCATION '{path.as_uri()}'")
        return [condition.failing_rows(engine, find) for condition in conditions]


def _token(match: re.Match[str]) -> Token:
    kind, text = match.lastgroup or "", match[0]
    return Token(kind, text[1:-1].replace(text[-1] * 2, text[-1]) if kind == "name" else text)


def _find_problem(tokens: list[Token]) -> str | None:
    for token in tokens:
        if token.kind == "comment":
            return "has a comment"
        if token.kind == "other":
            return f"has an unexpected {token.text} outside quotes"
    code = [token.text.lower() if token.kind in ("word", "symbol") else "" for token in tokens]
    if "select" in code or any(one == "(" and following in _STARTS_QUERY for one, following in pairwise(code)):
        return "has a subquery, but a condition can read only its own row"
    depths = list(accumulate(((one == "(") - (one == ")") for one in code), initial=0))
    if min(depths) or depths[-1]:
        return "has a parenthesis that is not matched"
    if sum(token.kind != "value" for token in tokens) > MAX_TERMS:
        return f"has more than {MAX_TERMS} names and operators, which is the limit"
    return None if tokens else "is empty"


def _reason(message: str) -> str:
    """Shorten the engine's message, and leave out what it says about the query around the condition."""
    if "Unary operator 'NOT' requires a boolean" in message:
        return "it gives a value, and not true or false."
    if "This feature is not implemented" in message:  # the rest is a dump of the engine's own structures
        return "it has a list, a window function or other SQL that a condition on one row cannot have there."
    if "Regular expression did not compile" in message:  # the rest quotes the pattern, which may be a row's value
        return "a regular expression has a mistake."
    message = re.sub(r'SQL error: \w+\("(.*?)(?: at Line.*)?"\)', r"\1", message.rpartition("caused by")[2])
    message = re.sub(r"(?:C Data interface|External|Arrow) error: |Error during planning: ", "", message)
    message = message.replace("Expected: ), found:", "unexpected").replace("found: )", "found its end")
    message = excerpt(message.partition("\n\tCandidate")[0], 250)
    return message if message.endswith((".", "?")) else f"{message}."


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
