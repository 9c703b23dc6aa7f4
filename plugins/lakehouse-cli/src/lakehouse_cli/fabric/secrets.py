"""Keeps a pipeline's secrets out of the config. Each leaves a variable in its place, for `.env` to fill."""

import json
import re
from itertools import chain, count
from typing import Any

from lakehouse_cli.project.variables import DELIMITER, OPAQUE_KEY, placeholder, variable_name
from lakehouse_kit.secrets import may_be_secret

_HARMLESS_HEADER = re.compile(
    r"^(accept|user-agent|prefer)$|-(type|language|encoding|charset)$|version$", re.IGNORECASE
)
_PAIR = re.compile(
    r"""(?<![\w.-])([\w.-]{1,80})(["']?\s{0,9}[:=]\s{0,9}|>)"""
    r"""("[^"]*"|'[^']*'|(?<=>)[^<>]+(?=</)|(?:Bearer |Basic )?[^\s&<,;"'{}()]+)"""
)
_USER = re.compile(r"^(\w+://)(?:[^/?]*@|[^/?:]*:(?!\d+[/?])[^@]*@)")  # a password may hold a bare /
# Text in quotes, with the name that it is compared to, or a comment.
_LITERAL = re.compile(r"""(?:(?<![\w.])[\w.]{1,80}"?\s{0,9}=\s{0,9})?'[^']*'|\$\w*\$[^$]*|--.*|/\*[^*]*""")
_PAGING_VARIABLE = re.compile(r"\{\w+\}")


class Secrets:
    """Replaces the secrets of one activity with placeholders, and lists their variables."""

    def __init__(self, plugin: str) -> None:
        self._prefix = variable_name(plugin)
        self._known: dict[tuple[str, ...], str] = {}
        #: What each variable must hold.
        self.variables: dict[str, str] = {}

    def placeholder(self, name: str, meaning: str, value: str = "") -> str:
        """The items of a ForEach share a variable if they have the same secret `value`."""
        return self.variable(f"{self._prefix}_SECRET_{variable_name(name)}", meaning, value)

    def variable(self, name: str, meaning: str, identity: str = "") -> str:
        if (key := (name, meaning, identity)) not in self._known:
            numbered = (f"{name}_{number}" for number in count(len(self._known) + 1))
            self._known[key] = next(one for one in chain([name], numbered) if one not in self.variables)
            self.variables[self._known[key]] = meaning
        return placeholder(self._known[key])

    def header(self, name: str, value: str) -> str:
        if _HARMLESS_HEADER.search(name) or _needs_no_placeholder(value):
            return value
        return self.placeholder(name, f"the whole value of the {name} header", value)

    def url(self, url: str) -> str:
        address, separator, query = _USER.sub(r"\1", url).partition("?")
        start = host.end() if (host := re.match(r"\w+://[^/]*", address)) else 0
        pairs = (pair.partition("=") for pair in query.split("&"))
        query = "&".join(name + equals + self._value(name, value, "the URL") for name, equals, value in pairs)
        return address[:start] + self._opaque(address[start:], "the URL's path") + separator + query

    def rule(self, name: str, value: Any) -> Any:
        """A pagination rule may give a header, a parameter or a URL a constant."""
        if not isinstance(value, str) or re.match(r"\s*(\$|Headers[.\[]|RANGE:)", value, re.IGNORECASE):
            return value
        is_sent = name.lower().startswith(("headers", "queryparameters"))
        return self._value(name.rpartition(".")[2], value, "the pagination rules") if is_sent else self.url(value)

    def body(self, body: str) -> str:
        def scrub(name: str, value: Any) -> Any:
            if isinstance(value, dict):
                return {key: scrub(name if may_be_secret(name, "") else key, item) for key, item in value.items()}
            if isinstance(value, list):
                return [scrub(name, item) for item in value]
            if value is None or isinstance(value, bool):
                return value
            text = str(value) if may_be_secret(name, str(value)) else self.text(str(value), "the body")
            clean = self._value(name, text, "the body")
            return value if clean == str(value) else clean

        try:
            parsed = json.loads(body, strict=False)
        except ValueError:
            return self._opaque(self.text(body, "the body"), "the body")
        clean = scrub("", parsed)
        return body if clean == parsed else json.dumps(clean, ensure_ascii=False).replace("\\u0000", DELIMITER)

    def query(self, sql: str) -> str:
        """Search only the literals, since `a.session_id = b.session_id` names no secret."""
        return _LITERAL.sub(lambda found: self.text(found[0], "the query"), sql)

    def text(self, text: str, where: str) -> str:
        """Search whatever looks like `name=value`, `name: value` or `<name>value`, also inside quotes."""

        def replace(found: re.Match[str]) -> str:
            name, joint, value = found.groups()
            quote = value[0] if value[0] in "\"'" and value[0] == value[-1] else ""
            inner = value.strip(quote)
            if may_be_secret(name, inner):
                clean = self._value(name, inner, where)
            else:
                clean = self.text(inner, where) if quote else inner
            return found[0] if clean == inner else f"{name}{joint}{quote}{clean}{quote}"

        return _PAIR.sub(replace, text)

    def _value(self, name: str, value: str, where: str) -> str:
        if may_be_secret(name, value) and not _needs_no_placeholder(value):
            return self.placeholder(name, f"the value of {name} in {where}", value)
        return self._opaque(value, where)

    def _opaque(self, text: str, where: str) -> str:
        return OPAQUE_KEY.sub(lambda found: self.placeholder("key", f"the long key in {where}", found[0]), text)


def _needs_no_placeholder(value: str) -> bool:
    """Empty, a paging variable, or already a placeholder."""
    return bool(not value or _PAGING_VARIABLE.fullmatch(value) or re.fullmatch(r"(Bearer |Basic )?\0\w+\0", value))
