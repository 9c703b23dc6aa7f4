"""Turns a response's bytes into values: its charset, JSON or JSON Lines, and what to say when it is neither."""

import codecs
import json
import re
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from lakehouse_kit import decode_json, excerpt
from tap_rest_paginated.http.calls import Response

_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
_JSON_LINES_TYPE = re.compile(r"[^;]*(nd-?json|json-?l(ines)?\b|ldjson|stream\+json)", re.IGNORECASE)
_LINE = re.compile(rb"\S[^\n]*")
_JSON_START = re.compile(rb"\s*[\[{]")
_HALF_A_PAIR = re.compile(rb"(?<!\\)\\ud[89ab]\w\w[^\\]", re.IGNORECASE)
_NON_FINITE = re.compile(rb"-?(NaN|nan|Infinity|inf)\b")
_ERROR_MEMBERS = {"error", "errors", "message", "code", "status"}


class InvalidBodyError(ValueError):
    """Its text says what the API answered with, and the remedy."""


class TruncatedError(InvalidBodyError):
    """The body ends in the middle of a value."""


def to_utf8(response: Response) -> Response:
    """Convert a body in another charset.

    Valid UTF-8 stays as it is, whatever the header says: many servers declare ISO-8859-1 for all that they send.
    """
    content = response.content
    declared = _declared_charset(response)
    charset: str = json.detect_encoding(content)  # UTF-16 and UTF-32 show in the first bytes
    if charset.startswith("utf-8"):
        # A 7-bit charset such as ISO-2022-JP is valid UTF-8 too, but has escapes, which JSON cannot.
        if declared.lower() in ("utf-8", "utf8") or (content.isascii() and b"\x1b" not in content):
            return response
        charset = declared
    response.memory.need_scratch(6 * len(content))
    if charset == declared and b"\x1b" not in content and _is_utf8(content):
        return response
    try:
        transcoded = content.decode(charset).encode()
    except (LookupError, UnicodeError) as error:
        if isinstance(error, UnicodeDecodeError) and error.end == len(content):
            raise TruncatedError from None
        raise _wrong_charset(charset) from None
    response.memory.add(len(transcoded))
    return replace(response, transcoded=transcoded)


def decode(response: Response) -> Any:
    """The body's value. That of JSON Lines is the list of its lines."""
    text = response.utf8.removeprefix(codecs.BOM_UTF8)
    response.memory.add_json(text)
    is_labelled = _is_labelled_json_lines(response)
    if is_labelled and not text.strip():
        return []
    try:
        body = decode_json(text)
    except (ValueError, ArithmeticError, RecursionError) as error:
        if not ("trailing characters" in str(error) and (is_labelled or _JSON_START.match(text))):
            raise _explain(response, text, error) from None
        return _decode_lines(response, text)
    if is_labelled and not isinstance(body, list) and not _is_error(body) and b"\n" not in text.strip():
        return [body]
    return body


def _decode_lines(response: Response, text: bytes) -> list[Any]:
    response.memory.add(64 * text.count(b"\n"))  # no comma counts these values
    values: list[Any] = []
    for line in _LINE.finditer(text):
        try:
            values.append(decode_json(line[0]))
        except (ValueError, ArithmeticError, RecursionError) as error:
            if not values:  # so it is one document, with something after it
                raise _invalid("text follows the end of the document") from None
            number, is_last = text.count(b"\n", 0, line.start()) + 1, not _LINE.search(text, line.end())
            raise _explain(response, line[0], error, f" in line {number:,}", may_be_cut=is_last) from None
    if _is_error(values[-1]) and not (isinstance(values[0], dict) and values[0].keys() <= _ERROR_MEMBERS):
        said = response.excerpt(line[0])  # a streaming API has sent its status 200 by the time that it fails
        raise InvalidBodyError(f"JSON Lines that end in an error: {said}. Run again when the API is well.")
    return values


def _explain(
    response: Response, text: bytes, error: Exception, where: str = "", *, may_be_cut: bool = True
) -> InvalidBodyError:
    reason = str(error).removeprefix("JSON is malformed: ")
    found = re.search(r"\(byte (\d+)\)$", reason)
    position = int(found[1]) if found else 0
    if isinstance(error, RecursionError):
        return InvalidBodyError("JSON that is nested too deeply. Leave the nested field out in params.")
    if "surrogate" in reason or ("truncated" in reason and _HALF_A_PAIR.search(text)):
        return InvalidBodyError(
            "half of a surrogate pair, such as a cut emoji, which has no form in UTF-8. "
            "Correct the text at the source, or leave its field out in params."
        )
    if may_be_cut and ("truncated" in reason or (position >= len(text) and "number" in reason)):
        return TruncatedError()
    if not (where or _JSON_START.match(text)):
        return InvalidBodyError(f"something other than JSON: {response.quote}. Check base_url, path and auth.")
    if "UTF-8" in reason:
        return _wrong_charset(_declared_charset(response))
    if isinstance(error, ArithmeticError) or "out of range" in reason:
        return _invalid(f"a number{where} is out of range")
    if number := _NON_FINITE.search(text, max(0, position - 4), position + 10):
        return InvalidBodyError(
            f"invalid JSON: a bare {number[0].decode()}{where or f' at byte {number.start():,}'}, which JSON does "
            "not allow. Have the API send null or text in its place, or leave that field out in params."
        )
    return _invalid(f"{reason}{where}: {response.excerpt(text)}")


def _invalid(reason: str) -> InvalidBodyError:
    return InvalidBodyError(f"invalid JSON: {reason}. Report it to the API's owner, or leave the field out in params.")


def _wrong_charset(charset: str) -> InvalidBodyError:
    return InvalidBodyError(
        f"a body that cannot be read as {excerpt(charset)}. Have the API declare its real charset in Content-Type, "
        "or ask for UTF-8 with the header Accept-Charset."
    )


def _declared_charset(response: Response) -> str:
    declared = _CHARSET.search(response.headers.get("Content-Type", ""))
    return declared[1] if declared else "UTF-8"


def _is_utf8(content: bytes) -> bool:
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return True


def _is_labelled_json_lines(response: Response) -> bool:
    """Only a label tells a single line from a JSON document."""
    is_file = urlsplit(response.url).path.lower().endswith((".jsonl", ".ndjson"))
    return is_file or bool(_JSON_LINES_TYPE.match(response.headers.get("Content-Type", "")))


def _is_error(value: Any) -> bool:
    return (
        isinstance(value, dict) and value.keys() <= _ERROR_MEMBERS and bool(value.get("error") or value.get("errors"))
    )
