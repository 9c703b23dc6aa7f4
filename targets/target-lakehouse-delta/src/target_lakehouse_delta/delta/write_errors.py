"""Turns the Delta library's errors into a cause and a remedy. Their text may quote rows, so little is passed on."""

import re

from lakehouse_kit import ConnectorError, ErrorKind, excerpt
from target_lakehouse_delta.storage.store import fault_kind

DAMAGE_REMEDY = (
    "Put back a copy of the table, or move its folder out of Tables and load it again (meltano run --full-refresh)."
)
_ANOTHER_TABLE = "give the stream another table under streams"
# By the library's name for a table feature: the name that Spark gives it, and how to do without it.
_FEATURES = {
    "ClusteredTable": ("liquid clustering", "DROP FEATURE clustering"),
    "TypeWidening": ("type widening", "DROP FEATURE typeWidening"),
    "TypeWideningPreview": ("type widening", "DROP FEATURE typeWidening"),
    "RowTracking": ("row tracking", None),
    "IdentityColumns": ("identity columns", None),
}
_FAILED_CHECK = re.compile(r"^- (check constraint|column invariant on|generated column|non-nullable column) (.*)", re.M)
_VALUES = re.compile(r"""['"].*['"]|(?<==)[^/\s]+(?=/)""", re.DOTALL)


def explain(error: Exception, path: str, action: str = "write") -> ConnectorError:
    text = str(error).partition("Preview of invalid data")[0]
    cause, remedy, kind = _diagnose(text)
    return ConnectorError(f"cannot {action} {path}: {cause}.", remedy, kind=kind)


def _diagnose(text: str) -> tuple[str, str, ErrorKind | None]:
    """Return the cause, the remedy and the kind."""
    required = [f"non-nullable column `{name}`" for name in re.findall(r"Column '(.*)' is declared as non-null", text)]
    if required or "failed validation check" in text:
        checks = ", ".join([*required, *map(" ".join, _FAILED_CHECK.findall(text))]) or "constraints"
        return (
            f"rows break the table's {excerpt(checks)}",
            "Correct them at the source or filter them with a stream map, or drop the constraint in Spark.",
            ErrorKind.DATA_REJECTED,
        )
    if listed := re.search(r"[Uu]nsupported (?:\w+ )?features?[^:]*: \[?([^]]*)", text):
        features = re.findall(r'(?:Unknown\(")?(\w+)', listed[1])
        names, drops = zip(*(_FEATURES.get(feature, (feature, None)) for feature in features), strict=True)
        drop = f", or run ALTER TABLE ... {drops[0]} in Spark" if len(drops) == 1 and drops[0] else ""
        return (
            f"it uses {' and '.join(names)}, which the Delta library does not support",
            f"Copy it into a table without that feature, or {_ANOTHER_TABLE}{drop}.",
            ErrorKind.CONFIGURATION,
        )
    if "table is append-only" in text:
        return (
            "the table has delta.appendOnly set, and this load changes or removes rows",
            f"Unset that table property, or {_ANOTHER_TABLE}.",
            ErrorKind.CONFIGURATION,
        )
    detail = excerpt(_VALUES.sub("...", text), 600).rstrip(".")
    if re.search(r"No space left|quota|File too large", text, re.IGNORECASE):
        return detail, "Free some space in the store.", ErrorKind.STORAGE_UNAVAILABLE
    if fault_kind(text) is ErrorKind.ACCESS_DENIED:
        return detail, "Check the sign-in's permissions on the store.", ErrorKind.ACCESS_DENIED
    if re.search(r"\.parquet\b.*not found|Parquet error|[Cc]orrupt", text):
        return f"one of its files is missing or damaged ({detail})", DAMAGE_REMEDY, None
    if re.search(r"Generic (LocalFileSystem|MicrosoftAzure|S3) error", text):
        return detail, "Check that the store can be reached, and run again.", ErrorKind.STORAGE_UNAVAILABLE
    if "Resources exhausted" in text:
        return "the merge ran out of memory or temporary space", "Set batch_size_rows, for smaller commits.", None
    return (
        f"the Delta library failed ({detail})",
        f"Check the table with `lakehouse doctor`, or {_ANOTHER_TABLE}.",
        None,
    )
