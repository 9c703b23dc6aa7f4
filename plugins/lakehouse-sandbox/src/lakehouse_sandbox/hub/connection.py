"""Speaks AMQP with one client: frames in, frames out. It does no I/O."""

import re
import struct
import time
from dataclasses import dataclass, field
from typing import Any

from lakehouse_sandbox.hub import amqp, errors, service
from lakehouse_sandbox.hub.amqp import Byte, Code, Described, Short, Symbol, encode
from lakehouse_sandbox.hub.errors import Error, RefusedError
from lakehouse_sandbox.hub.log import Hub, Reader

_FRAME_BYTES = 64 << 10
_MESSAGE_BYTES = 1 << 20
_WINDOW = 1 << 30
_EVENTS_AT_ONCE = 250
_ADDRESS = re.compile(r"amqps?://[^/]+/([^/]+)(?:/ConsumerGroups/([^/]+))?(?:/Partitions/([^/]+))?")
_NODES = ("$cbs", "$management")
# A settled transfer's handle, delivery id, empty tag, format and "more", with the fields after it left null.
_TRANSFER = b"\0\x53\x14\xc0\x15\x0b\x70%b\x70%b\xa0\x00\x43\x41%b\x40\x40\x40\x40\x40"


@dataclass
class _Link:
    handle: int
    address: str
    sends: bool  # the hub does, and the client receives
    partition: str | None = None
    reader: Reader | None = None
    position: int = -1
    sent: int = 0
    credit_until: int = 0
    arriving: bytearray = field(default_factory=bytearray)


class Connection:
    """One client's connection. It has one session, as the client library's connections do."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._input = bytearray()
        self._output: list[bytes] = []
        self._links: dict[int, _Link] = {}
        self._channel = self._sent = self._received = 0
        self._requests = service.Requests(hub)
        self._idle_timeout, self._last_input = hub.idle_timeout, time.monotonic()
        self._is_closed = False

    def receive(self, data: bytes) -> None:
        if self._is_closed:
            return
        if data:
            self._last_input = time.monotonic()
        elif time.monotonic() > self._last_input + self._idle_timeout:
            self._send(Code.CLOSE, _described(errors.IDLE_CONNECTION))
            self.close()
        self._input += data
        while len(self._input) >= 8:
            is_header = self._input.startswith(b"AMQP")
            size = 8 if is_header else int.from_bytes(self._input[:4])
            if len(self._input) < size:
                return
            frame = bytes(self._input[:size])
            del self._input[:size]
            if is_header:
                self._output.append(frame)
                if frame[4]:  # SASL comes first
                    self._send(Code.SASL_MECHANISMS, [Symbol("ANONYMOUS")])
            elif size > 8:  # else a heartbeat
                performative, end = amqp.decode(frame, 4 * frame[4])
                self._channel = int.from_bytes(frame[6:8])
                self._handle(performative.code, [*performative.value, *[None] * 14], frame[end:])

    def pending_output(self) -> bytes:
        """Return the responses so far, and the events that the client has credit for."""
        for link in list(self._links.values()):
            if link.address not in _NODES and not self._requests.is_signed_in:
                self._detach(link.handle, errors.UNAUTHORIZED)
            elif link.reader and link.reader.error:
                self._detach(link.handle, link.reader.error)
            elif link.reader and (credit := link.credit_until - link.sent) > 0:
                for event in self._hub.deliver(link.reader.partition, link.position, min(credit, _EVENTS_AT_ONCE)):
                    self._transfer(link, service.annotated(event))
                    link.position = event.sequence
        output, self._output = self._output, []
        return b"".join(output)

    def close(self) -> None:
        self._is_closed = True
        for handle in list(self._links):
            self._release(handle)

    def _handle(self, code: int, fields: list[Any], payload: bytes) -> None:
        # The client reads fields by position, so each response has them all.
        match code:
            case Code.SASL_INIT:
                self._send(Code.SASL_OUTCOME, Byte(0), None)
            case Code.OPEN:
                idle_timeout = int(1000 * self._idle_timeout)
                self._send(Code.OPEN, "sandbox", None, _FRAME_BYTES, Short(1), idle_timeout, *[None] * 5)
            case Code.BEGIN:
                self._send(Code.BEGIN, Short(self._channel), 0, _WINDOW, _WINDOW, 255, None, None, None)
            case Code.ATTACH:
                self._attach(fields)
            case Code.FLOW if link := self._links.get(fields[4]):
                link.credit_until = (fields[5] or 0) + fields[6]
            case Code.TRANSFER if link := self._links.get(fields[0]):
                self._accept_transfer(link, fields, payload)
            case Code.DETACH if fields[0] in self._links:
                self._detach(fields[0])
            case Code.END | Code.CLOSE:
                self._send(Code(code), None)

    def _attach(self, fields: list[Any]) -> None:
        name, handle, sends, _, _, source, target = fields[:7]
        address = (source if sends else target).value[0]
        link = self._links[handle] = _Link(handle, address, sends)
        ends: list[Described | None] = [Described(Code.SOURCE, [address]), Described(Code.TARGET, [address])]
        refusal = None
        try:
            if address not in _NODES:
                self._route(link, source.value, fields[13] or {})
        except RefusedError as refused:
            ends, refusal = [None, None], refused.error
        modes = Byte(1 if sends else 2), Byte(0)
        self._send(Code.ATTACH, name, handle, not sends, *modes, *ends, None, None, 0, _MESSAGE_BYTES, None, None, None)
        if refusal:
            self._detach(handle, refusal)
        elif not sends:
            self._send(Code.FLOW, self._received, _WINDOW, self._sent, _WINDOW, handle, 0, _WINDOW, *[None] * 4)

    def _route(self, link: _Link, source: list[Any], properties: dict[str, Any]) -> None:
        hub, match = self._hub, _ADDRESS.fullmatch(link.address)
        name, group, link.partition = match.groups() if match else ("", None, None)
        hub.raise_fault("attach")
        if not self._requests.is_signed_in:
            raise RefusedError(errors.UNAUTHORIZED)
        exists = name.lower() == hub.name.lower() and link.partition in (None, *hub.partitions)
        if not exists or (link.sends and (group or "").lower() not in hub.groups):
            raise RefusedError(errors.not_found(link.address))
        if group and link.partition:
            reader = Reader(group.lower(), link.partition, properties.get("com.microsoft:epoch"))
            selector = next((one.value for one in (source[7] or {}).values()), "")
            link.position = service.start_of(hub.partitions[link.partition], selector)
            hub.admit(reader)
            link.reader = reader

    def _detach(self, handle: int, error: Error | None = None) -> None:
        self._release(handle)
        self._send(Code.DETACH, handle, True, error and _described(error))

    def _release(self, handle: int) -> None:
        if reader := self._links.pop(handle).reader:
            self._hub.release(reader)

    def _accept_transfer(self, link: _Link, fields: list[Any], payload: bytes) -> None:
        _, delivery, _, message_format, settled, more = fields[:6]
        self._received += 1
        link.arriving += payload
        if more:
            return
        message, link.arriving = bytes(link.arriving), bytearray()
        if link.address not in _NODES:
            service.publish(self._hub, link.partition, message, is_batch=message_format == service.BATCH_FORMAT)
        if not settled:
            self._send(Code.DISPOSITION, True, delivery, None, True, Described(Code.ACCEPTED, []), None)
        if link.address in _NODES:
            reply = self._requests.respond(link.address, message)
            reply_link = next(one for one in self._links.values() if one.sends and one.address == link.address)
            self._transfer(reply_link, reply)

    def _transfer(self, link: _Link, message: bytes) -> None:
        handle, delivery, room = struct.pack(">I", link.handle), struct.pack(">I", self._sent), _FRAME_BYTES - 64
        for start in range(0, len(message), room):
            performative = _TRANSFER % (handle, delivery, encode(start + room < len(message)))
            self._output.append(amqp.frame(self._channel, performative + message[start : start + room]))
        self._sent += 1
        link.sent += 1

    def _send(self, code: Code, *fields: Any) -> None:
        body = encode(Described(code, fields))
        self._output.append(amqp.frame(self._channel, body, is_sasl=code >= Code.SASL_MECHANISMS))


def _described(error: Error) -> Described:
    return Described(Code.ERROR, [Symbol(error.condition), error.description, None])
