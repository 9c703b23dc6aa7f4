"""Refuses table hints that overrule the tap's isolation level, also in the views that a stream reads."""

from lakehouse_kit import ConnectorError, ErrorKind, classified_as
from tap_sql.dialects.mssql.queries import literal, quote, sources, words
from tap_sql.session import Session

_EFFECTS = {
    **dict.fromkeys(("nolock", "readuncommitted"), "reads uncommitted rows"),
    "readpast": "skips locked rows",
    **dict.fromkeys(("readcommitted", "readcommittedlock"), "reads outside the snapshot"),
    **dict.fromkeys(
        ("holdlock", "serializable", "repeatableread", "tablock", "tablockx", "updlock", "xlock"), "blocks writers"
    ),
}
_DEFINITION = """
SELECT OBJECT_SCHEMA_NAME(o.id), OBJECT_NAME(o.id), OBJECT_DEFINITION(o.id), s.base_object_name
FROM (SELECT COALESCE(OBJECT_ID({nearest}), OBJECT_ID({name})) AS id) o LEFT JOIN sys.synonyms s ON s.object_id = o.id
"""


@classified_as(ErrorKind.CONFIGURATION)
def refuse_hints(session: Session, select: str) -> None:
    """Raise if the query has such a hint, or any view, function or synonym that it reads.

    Like the server, it looks for a name with no schema first in the schema of the view that uses it.
    """
    texts, seen = [("", "", select)], set()
    for schema, name, text in texts:
        for hint in sorted(words(text) & _EFFECTS.keys()):
            cause = f"has the hint {hint.upper()}, which {_EFFECTS[hint]}."
            if not name:
                raise ConnectorError(f"its query or where {cause}", "Remove the hint.")
            raise ConnectorError(f"{quote(schema, name)} {cause}", "Load its tables, or its SELECT without the hint.")
        for source in sorted(sources(text)):
            nearest = quote(*(schema, *source)[-2:])
            for found in session.rows(_DEFINITION.format(nearest=literal(nearest), name=literal(quote(*source)))):
                if found not in seen:
                    seen.add(found)
                    own_schema, own_name, definition, synonym_for = found
                    texts.append((own_schema, own_name, f"FROM {synonym_for}" if synonym_for else definition or ""))
