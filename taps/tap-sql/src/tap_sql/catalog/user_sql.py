"""Checks that a `query` or a `where` stays inside the brackets that the tap puts around it."""

import re
from itertools import accumulate

from lakehouse_kit import ConnectorError, ErrorKind, classified_as


@classified_as(ErrorKind.CONFIGURATION)
def one_expression(sql: str, setting: str, quoted_text: str) -> str:
    """Return it without a last semicolon. A second statement could end the read-only transaction, and then write."""
    bare = re.sub(quoted_text, _blank, sql, flags=re.DOTALL)
    if last := re.search(r";[\s;]*\Z", bare):
        sql, bare = sql[: last.start()], bare[: last.start()]
    if first := re.match(r"[\s;]*;", bare):  # T-SQL is often written as ;WITH
        sql, bare = sql[first.end() :], bare[first.end() :]
    depths = list(accumulate((1 if one == "(" else -1 for one in re.findall(r"[()]", bare)), initial=0))
    if ";" in bare:
        raise ConnectorError(f"its {setting} has several statements.", "The tap only reads: leave one, with no ;.")
    if min(depths) < 0 or depths[-1] or re.search(r"""['"]|/\*""", bare):
        raise ConnectorError(f"its {setting} has a bracket, a quote or a comment with no partner.", "Correct it.")
    return sql


def _blank(found: re.Match[str]) -> str:
    """Databases differ on whether comments nest, so one that would is left unpaired."""
    if found[0].startswith("/*") and "/*" in found[0][1:]:
        return found[0]
    return (" " if found[0].startswith(("--", "/*", "#")) else "_") * len(found[0])
