"""What Event Hubs adds to AMQP: tokens, management requests, batches, selectors and annotations."""

import base64
import hmac
import re
import struct
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote_plus

from lakehouse_sandbox.hub import amqp, errors
from lakehouse_sandbox.hub.amqp import Code, Described, Long, Symbol, Timestamp, encode
from lakehouse_sandbox.hub.errors import RefusedError
from lakehouse_sandbox.hub.log import Event, Hub, Partition

BATCH_FORMAT = 0x80013700
_SELECTOR = re.compile(r"amqp\.annotation\.x-opt-([a-z-]+) >(=?) '(.*)'")
_SEQUENCE, _TIME, _OFFSET = (encode(Symbol(f"x-opt-{name}")) for name in ("sequence-number", "enqueued-time", "offset"))
_STAMP = struct.Struct(f">{len(_SEQUENCE)}sBq{len(_TIME)}sBq{len(_OFFSET)}sBB")


@dataclass
class Requests:
    """One connection's requests to `$cbs` and `$management`, and the token that it has put."""

    _hub: Hub
    _expires: float = 0.0

    @property
    def is_signed_in(self) -> bool:
        return time.time() < self._expires

    def respond(self, node: str, request: bytes) -> bytes:
        parts = {section.code: section.value for section, _ in amqp.sections(request)}
        arguments, value = parts[Code.APPLICATION_PROPERTIES], None
        outcome: dict[str, Any] = {"status-code": 202 if node == "$cbs" else 200, "status-description": "OK"}
        try:
            self._hub.raise_fault(node)
            if node == "$cbs":
                self._put_token(parts[Code.VALUE], arguments["name"], arguments["expiration"] / 1000)
            else:
                _check_token(self._hub, arguments["security_token"], self._expires)
                value = _properties(self._hub, arguments["name"], arguments.get("partition"))
        except RefusedError as refused:
            status, condition, description = refused.error
            outcome = {"status-code": status, "status-description": description, "error-condition": Symbol(condition)}
        reply = [
            Described(Code.PROPERTIES, [*[None] * 5, parts[Code.PROPERTIES][0], *[None] * 7]),
            Described(Code.APPLICATION_PROPERTIES, outcome),
            Described(Code.VALUE, value),
        ]
        return b"".join(map(encode, reply))

    def _put_token(self, token: str, audience: str, expires: float) -> None:
        expires = _check_token(self._hub, token, expires)
        if audience.split("/")[3].lower() != self._hub.name.lower():
            raise RefusedError(errors.not_found(audience))
        self._expires = expires


def _check_token(hub: Hub, token: str | bytes, expires: float) -> float:
    """Return when the token expires. A shared access signature says so itself."""
    token = token.decode() if isinstance(token, bytes) else token
    is_valid = token in hub.tokens
    if token.startswith("SharedAccessSignature "):
        fields = dict(parse_qsl(token.partition(" ")[2]))
        signed, expires = f"{quote_plus(fields['sr'])}\n{fields['se']}", int(fields["se"])
        is_valid = fields["sig"] == base64.b64encode(hmac.digest(hub.key.encode(), signed.encode(), "sha256")).decode()
    if not is_valid:
        raise RefusedError(errors.INVALID_SIGNATURE)
    if expires <= time.time():
        raise RefusedError(errors.EXPIRED_TOKEN)
    return expires


def _properties(hub: Hub, name: str, partition: str | None) -> dict[str, Any]:
    with hub.lock:
        if name.lower() != hub.name.lower() or partition not in (None, *hub.partitions):
            raise RefusedError(errors.not_found(name))
        if partition is None:
            return {"name": hub.name, "created_at": Timestamp(hub.created), "partition_ids": list(hub.partitions)}
        log = hub.partitions[partition]
        return {
            "name": hub.name,
            "partition": partition,
            "begin_sequence_number": Long(min(log.first, log.last)),
            "last_enqueued_sequence_number": Long(log.last),
            "last_enqueued_offset": str(log.last),
            "last_enqueued_time_utc": Timestamp(log.last_enqueued),
            "is_partition_empty": log.first > log.last,
        }


def publish(hub: Hub, partition: str | None, message: bytes, *, is_batch: bool) -> None:
    """Store a producer's message, or each message of its batch."""
    inner = [section.value for section, _ in amqp.sections(message) if section.code == Code.DATA] if is_batch else None
    key = _split(message)[1].get("x-opt-partition-key")
    hub.append(partition or hub.partition_for(key and amqp.decode(key)[0]), map(_split, inner or [message]))


def _split(message: bytes) -> tuple[bytes, dict[str, Any]]:
    sections = amqp.sections(message)
    annotations = (amqp.encoded_values(data) for section, data in sections if section.code == Code.ANNOTATIONS)
    return b"".join(data for section, data in sections if section.code > Code.ANNOTATIONS), next(annotations, {})


def start_of(log: Partition, selector: str) -> int:
    """The sequence number after which a consumer's selector starts. Here an offset is the sequence number too."""
    match = _SELECTOR.fullmatch(selector)
    if match is None or match[3] == "@latest":
        return log.last
    after = int(match[3]) - bool(match[2])
    if match[1] == "enqueued-time":
        return next((event.sequence - 1 for event in log.events if event.enqueued > after), log.last)
    if after > log.last:
        raise RefusedError(errors.past_the_end(match[3], log.last))
    return after


def annotated(event: Event) -> bytes:
    """The event as a consumer gets it."""
    offset = b"%d" % event.sequence
    stamp = _STAMP.pack(_SEQUENCE, 0x81, event.sequence, _TIME, 0x83, event.enqueued, _OFFSET, 0xA1, len(offset))
    own = amqp.pairs({Symbol(name): item for name, item in event.annotations.items()}) if event.annotations else b""
    annotations = amqp.compound(0xD1, 6 + 2 * len(event.annotations), stamp + offset + own)
    return b"\0\x53\x72" + annotations + event.message
