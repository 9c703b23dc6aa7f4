"""Writes names and values in T-SQL, and takes apart the T-SQL that users write."""

import re
from collections.abc import Collection
from datetime import date, datetime
from decimal import Decimal
from functools import reduce
from itertools import pairwise

from lakehouse_kit import ConnectorError, ErrorKind

_BLOCK_COMMENT = r"/\*(?:(?!/\*|\*/).{})*+\*/"
# T-SQL's block comments nest. A regular expression cannot recurse, so this one matches up to nine levels.
_COMMENT = r"--[^\n]*|" + reduce(lambda inner, outer: outer.format(f"|{inner}"), [_BLOCK_COMMENT] * 9, "(?!)")
_NAME = r"""\[(?:[^\]]|\]\])*\]|"(?:[^"]|"")*\""""
QUOTED_TEXT = rf"'[^']*'|{_NAME}|{_COMMENT}"
# In an outline. Nothing but these definitions may come before the SELECT, since T-SQL needs no ; between statements.
_DEFINITION = r"(?:XMLNAMESPACES\s*\(\s*\)|[\w@#$]+(?:\s*\(\s*\)\s*|\s+)AS\s*\(\s*\))"
_WITH = re.compile(rf"\s*WITH\s+{_DEFINITION}(?:\s*,\s*{_DEFINITION})*\s*", re.IGNORECASE)
_PART = rf"(?:{_NAME}|[\w@#$]+)"
_FIRST_DATETIME = datetime.fromisoformat("1753-01-01")


def quote(*names: str) -> str:
    return ".".join(f"[{name.replace(']', ']]')}]" for name in names if name)


def literal(value: object) -> str:
    """These forms of a time mean the same in every language and DATEFORMAT."""
    match value:
        case str():  # the server drops a backslash that ends a line, and the line break with it
            return "N'" + re.sub(r"\\\r?\n", lambda end: f"\\{end[0]}{end[0][1:]}", value).replace("'", "''") + "'"
        case datetime():
            return f"CAST('{value.isoformat()}' AS {'datetimeoffset' if value.tzinfo else 'datetime2'})"
        case date():
            return f"CAST('{value.isoformat()}' AS date)"
        case int() | Decimal():
            return f"{Decimal(value):f}"
    raise TypeError(type(value))


def datetime_literal(value: object) -> str:
    """Compared with a datetime2, a datetime's .007 is .0066667, so its row would fall behind its own bookmark."""
    assert isinstance(value, datetime)
    return f"CAST('{max(value, _FIRST_DATETIME).isoformat(timespec='milliseconds')}' AS datetime)"


def rowversion_literal(value: object) -> str:
    """In this form the server can use an index on the column."""
    return f"0x{min(max(int(str(value)), 0), 2**64 - 1):016X}"


def as_subquery(query: str) -> tuple[str, str]:
    """Return the query's WITH clause, and the rest. A subquery may have no WITH, and no ORDER BY without a limit."""
    outline = _outline(query)
    start = found.end() if (found := _WITH.match(outline)) else 0
    if not re.match(r"\s*(SELECT\b|\()", outline[start:], re.IGNORECASE):
        raise ConnectorError(
            "its query is no SELECT.",
            "The tap only reads: write one SELECT, or select from a view.",
            kind=ErrorKind.CONFIGURATION,
        )
    order = re.search(r"\bORDER\s+BY\b", outline, re.IGNORECASE)
    if not order or re.search(r"\b(TOP|FOR\s+(XML|JSON))\b", outline, re.IGNORECASE):
        return query[:start], query[start:]
    has_offset = re.search(r"\bOFFSET\b[^,]*\bROWS?\b", outline[order.end() :], re.IGNORECASE)
    return query[:start], query[start : None if has_offset else order.start()]


def words(sql: str) -> set[str]:
    """Return its names and keywords in lower case, and `*` if it selects all columns of something."""
    tokens = _tokens(sql.lower(), _PART)
    has_star = any(one == "*" and after in (",", "from") for one, after in pairwise(tokens))
    names = {_unquoted(one) for one in tokens if re.fullmatch(_PART, one)}
    return names | {"*"} if has_star else names


def depends_only_on(condition: str, columns: Collection[str]) -> bool:
    """Whether the condition compares these columns and constants, and reads no clock, function or other table."""
    known = {"and", "or", "not", "in", "is", "null", "like", "between", "n", *map(str.lower, columns)}
    return all(word in known or word[0].isdigit() for word in words(condition))


def sources(sql: str) -> set[tuple[str, ...]]:
    """Return the tables, views and functions that its FROM clauses name, each as a name with or without a schema."""
    found, is_in_from = set(), [False]  # for each open bracket
    for before, token in pairwise(["", *_tokens(sql, rf"{_PART}(?:\s*\.+\s*{_PART})*")]):
        is_source = is_in_from[-1] and before.lower() in ("from", "join", "apply", ",", "(")
        if token == "(":
            is_in_from.append(is_source)
        elif token == ")":
            is_in_from = is_in_from[:-1] or [False]
        elif token.lower() in ("from", "select", "values", "group", "order"):
            is_in_from[-1] = token.lower() == "from"
        elif is_source and (parts := re.findall(rf"{_PART}|\.\.", token)):
            found.add(tuple(_unquoted(part) for part in parts[-2:] if part != ".."))
    return found


def _tokens(sql: str, name: str) -> list[str]:
    """Leave out strings and comments."""
    tokens = re.findall(rf"{name}|{QUOTED_TEXT}|\S", sql, re.DOTALL)
    return [token for token in tokens if not token.startswith(("'", "--", "/*"))]


def _unquoted(name: str) -> str:
    return name[1:-1].replace(name[-1] * 2, name[-1]) if name[0] in '["' else name


def _outline(sql: str) -> str:
    """Blank the comments, and all that is inside quotes or brackets. Each character keeps its position."""
    bare = re.sub(QUOTED_TEXT, lambda one: (" " if one[0][0] in "-/" else "_") * len(one[0]), sql, flags=re.DOTALL)
    parts, depth = [], 0
    for part in re.split(r"([()])", bare):
        depth -= part == ")"
        parts.append(" " * len(part) if depth else part)
        depth += part == "("
    return "".join(parts)
