"""A child stream: one walk for each parent, several at a time, and the rows in the parents' order."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import quote

from lakehouse_kit import ConnectorError, Record, excerpt, json_encoder
from tap_rest_paginated import urls
from tap_rest_paginated.answers import RefusedError
from tap_rest_paginated.calls import Call
from tap_rest_paginated.endpoint import Endpoint
from tap_rest_paginated.fabric_rules import parse_rules
from tap_rest_paginated.ledger import Identity, Ledger, digest
from tap_rest_paginated.paths import ABSENT, getter
from tap_rest_paginated.prefetch import Workers
from tap_rest_paginated.walk import Walk

HEAD_ROWS = 5000  # of one parent, that may wait for their turn

_IN_URL = re.compile(r"\{(?:parent\.)?([^{}/?&]+)\}|%7Bparent\.(.+?)%7D")
# A body may be GraphQL, where `{id}` has its own meaning.
_IN_TEXT = re.compile(r"\{parent\.([^{}\"]+)\}")
_IN_BODY = re.compile(rf'(?<!\\)"{_IN_TEXT.pattern}"|{_IN_TEXT.pattern}')


@dataclass(frozen=True)
class _Begun:
    walk: Walk
    ledger: Ledger
    head: list[Record]
    rest: Iterator[list[Record]]
    is_again: bool  # the parent has changed since these children were read
    is_missing: bool = False


class Children:
    def __init__(self, endpoint: Endpoint, workers: Workers, parent_keys: Sequence[str]) -> None:
        """`parent_keys` are given if a parent may come again, in a later version."""
        settings = endpoint.settings
        self.endpoint = endpoint
        self._workers = workers
        rule = parse_rules(settings.pagination_rules or {}).range
        self._range_variable = rule and rule.variable
        self._fields: dict[str, None] = {}
        self._fill(lambda field: self._fields.setdefault(field, None) or "x")
        if not self._fields:
            raise ConnectorError(
                f"Stream {settings.name!r} has a parent, but uses none of its fields. Write a path like orders/{{id}}."
            )
        usual = {f"{settings.parent}_{field}".replace(".", "_"): field for field in self._fields}
        self._copied = usual if settings.parent_fields is None else settings.parent_fields
        self._parent_keys = parent_keys
        self._parents: set[Identity] = set()
        self._asked: set[Identity] = set()
        self._keys: set[Identity] = set()
        self._total: int | None = 0

    def blocks(self, parents: list[Record]) -> Iterator[list[Record]]:
        begun: deque[Future[_Begun]] = deque()
        try:
            for arguments in self._calls(parents):
                begun.append(self._workers.submit(partial(self._begin, *arguments)))
                if len(begun) >= 2 * self._workers.count:
                    yield from self._finish(begun.popleft().result())
            while begun:
                yield from self._finish(begun.popleft().result())
        finally:
            for future in begun:
                future.cancel()

    @property
    def source_rows(self) -> int | None:
        """The sum of the API's counts, if it gave one for each parent."""
        return self._total if self._asked else None

    def _calls(self, parents: list[Record]) -> Iterator[tuple[Call, Record, bool]]:
        for parent in parents:
            values = {field: _field_of(parent, field, required=True) for field in self._fields}
            if None in values.values():
                self.endpoint.missing_parents += 1
                continue
            inherited = {name: _field_of(parent, field, required=False) for name, field in self._copied.items()}
            is_new = _add(self._asked, (values, inherited))  # two parents may lead to the same children
            is_again = bool(self._parent_keys) and not _add(self._parents, [parent[key] for key in self._parent_keys])
            if is_new or is_again:
                yield self._fill(values.__getitem__), inherited, is_again

    def _fill(self, value_of: Callable[[str], Any]) -> Call:
        """The stream's call for one parent. Each value stays text: it cannot leave its segment or its string."""

        def in_url(place: re.Match[str]) -> str:
            field = place[1] or place[2]
            if field == self._range_variable and "parent." not in place[0]:
                return place[0]
            if (text := urls.text(value_of(field))) in ("", ".", "..") and "?" not in call.url[: place.start()]:
                raise ConnectorError(
                    f"a parent's {field} is {text!r}, which would lead to another path. Filter it out."
                )
            return quote(text, safe="")

        def in_body(place: re.Match[str]) -> str:
            if place[1]:
                return json_encoder.encode(value_of(place[1])).decode()
            text = urls.text(value_of(place[2]))
            return json_encoder.encode(text).decode()[1:-1] if is_json else quote(text, safe="")

        call = self.endpoint.call
        is_json = (call.body or "").lstrip().startswith(("{", "["))
        headers = tuple(
            (name, _IN_TEXT.sub(lambda place: urls.text(value_of(place[1])), text)) for name, text in call.headers
        )
        body = call.body and _IN_BODY.sub(in_body, call.body)
        return replace(call, url=_IN_URL.sub(in_url, call.url), headers=headers, body=body)

    def _begin(self, call: Call, inherited: Record, is_again: bool) -> _Begun:
        """Runs on a worker, and so changes nothing that is shared."""
        ledger = Ledger(self.endpoint.settings.primary_keys)
        walk = self.endpoint.walk(call, ledger, inherited)
        head, blocks = list[Record](), walk.blocks(call)
        try:
            for block in blocks:
                head += block
                if len(head) >= HEAD_ROWS:
                    break
        except RefusedError as error:
            if error.status != 404 or walk.pages:
                raise
            if not self.endpoint.settings.skip_missing:
                raise ConnectorError(f"{error} If a 404 means that there are none, set skip_missing.") from None
            return _Begun(walk, ledger, head, blocks, is_again, is_missing=True)
        return _Begun(walk, ledger, head, blocks, is_again)

    def _finish(self, begun: _Begun) -> Iterator[list[Record]]:
        ledger = begun.ledger
        yield self._unique(begun.head, begun)
        for block in begun.rest:
            yield self._unique(block, begun)
        self.endpoint.count(begun.walk, ledger)
        self.endpoint.missing_parents += begun.is_missing
        counted = 0 if begun.is_missing else begun.walk.source_rows
        self._total = None if self._total is None or counted is None else self._total + counted

    def _unique(self, records: list[Record], begun: _Begun) -> list[Record]:
        """An upsert would merge the children of two parents that share a key."""
        if begun.ledger.keys:
            keys = begun.ledger.keys_of(records)
            if not (begun.is_again or self._keys.isdisjoint(keys)):
                column = next(iter(self._copied), "a column from parent_fields")
                raise ConnectorError(f"two parents have a child with the same key. Add {column} to primary_keys.")
            self._keys.update(keys)
        return records


def _add(seen: set[Identity], value: object) -> bool:
    """Whether `value` is new."""
    before = len(seen)
    seen.add(digest(value))
    return len(seen) > before


def _field_of(parent: Record, field: str, *, required: bool) -> Any:
    """A field by its name, or a nested one by `a.b` or its JSONPath."""
    value = parent.get(field, ABSENT)
    if value is ABSENT and "." in field:
        value = getter(field if field.startswith("$") else f"$.{field}", ABSENT)(parent)
        if value is ABSENT and parent.get(field.partition(".")[0], ABSENT) is None:
            value = None
    if required and (value is ABSENT or isinstance(value, dict | list)):
        raise ConnectorError(
            f"a parent has no single value for {field!r}; it has {excerpt(', '.join(parent))}. Check the child's path."
        )
    return None if value is ABSENT else value
