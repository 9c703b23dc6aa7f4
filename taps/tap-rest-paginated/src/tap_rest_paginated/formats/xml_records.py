"""Finds the records in an XML response, also if there is only one or none, and shapes them and their envelope."""

import re
import threading
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from lakehouse_kit import ConnectorError
from lakehouse_kit.jsonpath import path_to
from tap_rest_paginated.formats.xml_elements import TEXT
from tap_rest_paginated.formats.xml_parsing import parse_xml
from tap_rest_paginated.formats.xml_shapes import Shape, Shaper, is_element, is_item_of, is_plural, local_name
from tap_rest_paginated.http.calls import Response
from tap_rest_paginated.response.conventions import ENVELOPE, RECORDS, normalize
from tap_rest_paginated.response.envelope import Envelope
from tap_rest_paginated.response.paging_signals import is_about_response
from tap_rest_paginated.response.records import VALUE_COLUMN
from tap_rest_paginated.stream_settings import StreamSettings

Path = tuple[str, ...]

_FEEDS: dict[str, Path] = {"rss": ("rss", "channel", "item"), "feed": ("feed", "entry")}
_NAME_STEP = re.compile(r"""\.([^.\[\]*\s]+)|\['([^']*)'\]|\["([^"]*)"\]""")
_NAMES = re.compile(rf"\$(?:{_NAME_STEP.pattern})*")
# These match a name as `normalize` writes it.
_ABOUT_THE_LIST = re.compile(
    r"pag(e|es|ing|ination|einfo)|(response)?(meta(data)?|headers?|status)|links?|cursors?|next"
)
_STATUS = re.compile(
    r"(error|fault|exception|warning).*|.*(message|msg|status)|(response|result|return|status)?(code|text)"
    r"|details?|description|reason|info(rmation)?|note|notice|stat|result|ack"
)
_SUCCESS = re.compile(r"ok|succe\w+|true|0+|20[04](ok)?|completed?|(no|zero)(data|re(sult|cord)s?)(found)?|none")
_NOT_RECORDS = re.compile(r"(error|fault|exception|warning|message)s?")
_WRAPPER = re.compile(r"body|.*(response|result|reply|return)")
#: Stands for the records of a response that has none, while no response has shown their name.
_NO_RECORDS = "_records"


class XmlDecoder:
    """Decodes the XML responses of one stream, on any thread. The first that has records says where they are."""

    def __init__(self, settings: StreamSettings, *, is_incremental: bool) -> None:
        setting = (settings.path_of_records or "").strip()
        if not setting and settings.columns.all_start_at_root:
            setting = "$"
        names = found[0] if (found := _NAMES.match(setting)) else ""
        self._path: Path = tuple(local_name("".join(step)) for step in _NAME_STEP.findall(names))
        #: What `records_path` has after the list of records, such as `[*].content`, if it is set.
        self._rest = setting.removeprefix(names) if setting else None
        # Any further name that the path takes items from is an array too.
        indexed = re.findall(r"([\w-]+)['\"]?\]?\[\s*[*?\d-]", self._rest or "")
        self._arrays = [*settings.xml_arrays, *indexed]
        self._shaper = Shaper(self._arrays, learns=not is_incremental, objects=re.findall(r"[\w-]+", self._rest or ""))
        self._checks_status = not settings.success_path
        self._usual_statuses: set[tuple[str, str]] = set()  # of the first response that had records
        self._shape: Shape | None = None  # of the records, once there have been any
        self._lock = threading.Lock()

    def decode(self, response: Response) -> Response:
        document = parse_xml(response)
        with self._lock:
            try:
                return self._shaped(response, document)
            except ConnectorError as error:
                raise ConnectorError(f"{response.call}: {error.cause}", error.remedy, kind=error.kind) from None

    def _shaped(self, response: Response, document: dict[str, Any]) -> Response:
        path = self._path if self._shape or self._rest is not None else _guess_path(document, response)
        if path and not self._shape and self._rest in ("", "[*]"):
            path = _to_items(document, path)
        holder, depth = _descend(document, path[:-1])
        name = _child_named(holder, path[-1]) if path and depth == len(path) - 1 else None
        records: list[Any] | None = None
        if name:
            elements = holder.pop(name)
            if self._rest is None and path[0] not in _FEEDS:
                _refuse_other_records(path, holder)
            if not self._shape:
                self._usual_statuses = _statuses(document)
            self._path, self._shape = path, self._shape or Shape(path[-1])
            records = self._shaper.shaped(elements if type(elements) is list else [elements], self._shape)
            records = [one if type(one) is dict else {VALUE_COLUMN: one} for one in records if one is not None]
        elif depth and (path[0] in _FEEDS or self._holds_nothing(path[depth - 1], holder)):
            records = []
        if records is not None:
            document = _stripped(document)
        # No row has a part of the envelope, so its shape may differ from page to page.
        body = Shaper(self._arrays, learns=True).shaped([document], Shape(""))[0] or {}
        if records is not None:
            _insert(body, path, records)
        # Where there are neither records nor signs of an empty list, the reader says what is wrong.
        is_known = path or self._rest is not None
        return replace(response, body=body, records_path=path_to(*path) + (self._rest or "") if is_known else None)

    def _holds_nothing(self, parent: str, element: Any) -> bool:
        """Whether the element has neither records under another name, nor a message or a failure in their place."""
        if not isinstance(element, dict):
            return element is None
        if TEXT in element or any(element[name] for name in _possible_records(parent, element)):
            return False
        return not self._checks_status or _statuses(element) <= self._usual_statuses or _has_total(element, 0)


def _statuses(element: Any, name: str = "") -> set[tuple[str, str]]:
    """Return the names and texts, at any depth, that may say that the request failed."""
    if isinstance(element, dict):
        return set().union(*(_statuses(value, name if key == TEXT else key) for key, value in element.items()))
    if isinstance(element, list):
        return set().union(*(_statuses(item, name) for item in element))
    is_status = isinstance(element, str) and _STATUS.fullmatch(normalize(local_name(name)))
    return {(local_name(name), element)} if is_status and not _SUCCESS.fullmatch(normalize(element)) else set()


def _stripped(element: Any) -> Any:
    """Spaces are no part of a total, a flag or a link."""
    if isinstance(element, dict):
        return {name: _stripped(value) for name, value in element.items()}
    if isinstance(element, list):
        return [_stripped(item) for item in element]
    return element.strip() if isinstance(element, str) else element


def _refuse_other_records(path: Path, holder: dict[str, Any]) -> None:
    """A path that was only guessed must not leave out records of another name."""
    for name in _possible_records(path[-2], holder):
        if _has_id(value[0] if type(value := holder[name]) is list else value):
            raise ConnectorError(
                f"the XML has records named <{local_name(name)}> beside those named <{path[-1]}>.",
                f"Set records_path, for example to {path_to(*path)}[*], and add a stream for the others.",
            )


def _child_named(element: Any, local: str) -> str | None:
    names = element if isinstance(element, dict) else ()
    return (
        local if local in names else next((one for one in names if is_element(one) and local_name(one) == local), None)
    )


def _descend(element: Any, path: Path) -> tuple[Any, int]:
    """Return the last element on the path that is there, and how many names lead to it."""
    for depth, local in enumerate(path):
        if not (name := _child_named(element, local)):
            return element, depth
        if type(element := element[name]) is list:
            raise ConnectorError(f"the element <{local}> repeats.", "Put [*] after it in records_path.")
    return element, len(path)


def _to_items(document: dict[str, Any], path: Path) -> Path:
    """A path to `<orders>` stands for each `<order>` in it."""
    holder, depth = _descend(document, path[:-1])
    if depth < len(path) - 1 or not (name := _child_named(holder, path[-1])) or type(element := holder[name]) is list:
        return path
    if (len(path) > 1 and is_item_of(path[-2], path[-1])) or not is_plural(path[-1]):
        return path
    items = [local_name(child) for child in _children(element) if is_item_of(name, child)]
    return (*path, items[0]) if len(items) == 1 else path if _children(element) else (*path, _NO_RECORDS)


def _insert(body: dict[str, Any], path: Path, records: list[Any]) -> None:
    for name in path[:-1]:
        inner = body.get(name)
        inner = inner[0] if isinstance(inner, list) else inner
        body[name] = body = inner if isinstance(inner, dict) else {}
    body[path[-1]] = records


def _children(element: Any) -> dict[str, Any]:
    return {name: value for name, value in element.items() if is_element(name)} if isinstance(element, dict) else {}


def _possible_records(parent: str, element: Any) -> list[str]:
    """Return the children that repeat, have fields or are named as items, and that do not describe the response."""
    return [
        name
        for name, value in _children(element).items()
        if is_item_of(parent, name)
        or (
            (type(value) is list or (type(value) is dict and TEXT not in value) or (value is None and is_plural(name)))
            and not _ABOUT_THE_LIST.fullmatch(normalize(local_name(name)))
        )
    ]


def _may_be_record(name: str, element: Any, lists: list[str]) -> bool:
    """Whether it has fields beside the `lists`, and no wrapper's name. Then there may be two of it next time."""
    local = normalize(local_name(name))
    is_wrapper = is_plural(local) or local in RECORDS or ENVELOPE.search(local) or _WRAPPER.fullmatch(local)
    return not is_wrapper and any(value for field, value in element.items() if field not in lists)


def _has_total(element: Any, count: int) -> bool:
    fields = {local_name(name): value for name, value in element.items()} if isinstance(element, dict) else {}
    return count in Envelope(fields, {}).totals().values()


def _has_id(element: Any) -> bool:
    return isinstance(element, dict) and any(normalize(local_name(name)) in ("id", "uuid") for name in element)


def _guess_path(document: dict[str, Any], response: Response) -> Path:
    """Go down from the root for as long as there is only one way. Return no path if what is there may be no list."""
    [(name, element)] = document.items()
    path: Path = (local_name(name),)
    if path[0] in _FEEDS:
        return _FEEDS[path[0]]
    endpoint = urlsplit(response.call.url).path.rstrip("/").rpartition("/")[2].partition(".")[0]
    while not _has_id(element):
        names = _possible_records(name, element)
        names += (one for one in _children(element) if local_name(one) == endpoint and one not in names)
        names = [one for one in names if is_item_of(name, one)] or [one for one in names if element[one]] or names
        # Any other field may belong to a single record, of which a list is only a part.
        others = (local_name(one) for one, value in _children(element).items() if value and one not in names)
        is_envelope = all(is_about_response(one) or _ABOUT_THE_LIST.fullmatch(normalize(one)) for one in others)
        if not names:
            is_list = is_plural(name) or normalize(path[-1]) in (normalize(endpoint), "data", "root")
            return (*path, _NO_RECORDS) if (is_list and is_envelope) or _has_total(element, 0) else ()
        if len(names) > 1 or not (is_envelope or is_item_of(name, names[0])):
            return ()
        child, value = names[0], element[names[0]]
        if len(path) > 1 and not is_item_of(name, child) and _may_be_record(name, element, names):
            return ()
        path = (*path, local_name(child))
        if (kind := _NOT_RECORDS.fullmatch(normalize(path[-1]))) and kind[1] not in response.call.url.lower():
            return ()
        is_record = _has_id(value) or is_item_of(endpoint, child) or (_has_total(element, 1) and not is_plural(child))
        if type(value) is list or is_item_of(name, child) or is_record:
            return path
        name, element = child, value
    return ()
