"""Names of tables and columns that every Fabric engine accepts."""

import hashlib
import re
from collections.abc import Iterable, Mapping

_REFUSED_IN_COLUMNS = re.compile(r"[ ,;{}()=`\x00-\x1f\x7f]")


def column_names(fields: Iterable[str], stored: Mapping[str, str]) -> dict[str, str]:
    """The column for each field. `stored` has those that the table already knows, which never change."""
    names = dict(stored)
    taken = {column.casefold() for column in names.values()}
    new = [field for field in fields if field not in names]
    for field in sorted(new, key=lambda field: _safe(field) != field):  # one that is safe as it is goes first
        column = _safe(field)
        while column.casefold() in taken:
            column += "_" + hashlib.sha256(field.encode()).hexdigest()[:6]
        names[field] = column
        taken.add(column.casefold())
    return names


def _safe(field: str) -> str:
    return _REFUSED_IN_COLUMNS.sub("_", field) or "_"
