"""The hub's port. It speaks AMQP, bare or inside a WebSocket."""

import base64
import hashlib
import re
import select
import socket
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager

from lakehouse_sandbox.hub.connection import Connection
from lakehouse_sandbox.hub.log import Hub
from lakehouse_sandbox.server import listen

_TICK_SECONDS = 0.02


def _read(peer: socket.socket, size: int = 1 << 16, flags: int = 0) -> bytes:
    if not (data := peer.recv(size, flags)):
        raise ConnectionResetError
    return data


def _accept_websocket(peer: socket.socket) -> None:
    request = b""
    while b"\r\n\r\n" not in request:
        request += _read(peer)
    key = b"".join(re.findall(rb"(?i)Sec-WebSocket-Key: *(\S+)", request))
    accept = base64.b64encode(hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
    peer.sendall(
        b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Protocol: AMQPWSB10\r\nSec-WebSocket-Accept: %b\r\n\r\n" % accept
    )


def _read_websocket(peer: socket.socket) -> bytes:
    """Read one frame of RFC 6455, from a client that sends whole binary frames."""
    kind, size = _read(peer, 2, socket.MSG_WAITALL)
    if kind & 0x0F == 8:  # a close frame
        raise ConnectionResetError
    if (size := size & 0x7F) > 125:
        size = int.from_bytes(_read(peer, 2 if size == 126 else 8, socket.MSG_WAITALL))
    masked = _read(peer, 4 + size, socket.MSG_WAITALL)
    return bytes(byte ^ masked[at % 4] for at, byte in enumerate(masked[4:]))


def _serve_connection(hub: Hub, peer: socket.socket) -> None:
    drops, stalls, output = hub.drops, hub.stalls, b""
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    if is_websocket := peer.recv(1, socket.MSG_PEEK) == b"G":  # of HTTP's GET
        _accept_websocket(peer)
    read = _read_websocket if is_websocket else _read
    with closing(Connection(hub)) as connection:
        while True:
            data = read(peer) if select.select([peer], [], [], 0 if output else _TICK_SECONDS)[0] else b""
            with hub.lock:  # so that a dropped connection sees nothing of a recreated hub
                if hub.drops > drops:
                    return
                output = b""
                if hub.stalls == stalls:
                    connection.receive(data)
                    output = connection.pending_output()
            if output:
                peer.sendall(struct.pack(">BBQ", 0x82, 127, len(output)) + output if is_websocket else output)


@contextmanager
def serve_hub(hub: Hub, port: int = 0) -> Iterator[Hub]:
    """Serve `hub` at its `connection_string`. Port 0 takes a free one."""
    try:
        with listen(lambda peer, *_: _serve_connection(hub, peer), port) as hub.port:
            yield hub
    finally:
        hub.drop_connections()
