"""The hub's port. It speaks AMQP, bare or inside a WebSocket."""

import base64
import hashlib
import re
import select
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

from lakehouse_sandbox.hub.connection import Connection
from lakehouse_sandbox.hub.log import Hub

_TICK_SECONDS = 0.02


class _Socket:
    def __init__(self, peer: socket.socket) -> None:
        self._peer = peer

    def read(self) -> bytes:
        return self._read(1 << 16)

    def write(self, data: bytes) -> None:
        self._peer.sendall(data)

    def _read(self, size: int, flags: int = 0) -> bytes:
        if not (data := self._peer.recv(size, flags)):
            raise ConnectionResetError
        return data


class _WebSocket(_Socket):
    """RFC 6455, for a client that sends whole binary frames."""

    def __init__(self, peer: socket.socket) -> None:
        super().__init__(peer)
        request = b""
        while b"\r\n\r\n" not in request:
            request += self._read(1 << 16)
        key = b"".join(re.findall(rb"(?i)Sec-WebSocket-Key: *(\S+)", request))
        accept = base64.b64encode(hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
        peer.sendall(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Protocol: AMQPWSB10\r\nSec-WebSocket-Accept: %b\r\n\r\n" % accept
        )

    def read(self) -> bytes:
        kind, size = self._read(2, socket.MSG_WAITALL)
        if kind & 0x0F == 8:
            raise ConnectionResetError
        if (size := size & 0x7F) > 125:
            size = int.from_bytes(self._read(2 if size == 126 else 8, socket.MSG_WAITALL))
        masked = self._read(4 + size, socket.MSG_WAITALL)
        return bytes(byte ^ masked[at % 4] for at, byte in enumerate(masked[4:]))

    def write(self, data: bytes) -> None:
        super().write(struct.pack(">BBQ", 0x82, 127, len(data)) + data)


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128


def _serve_connection(hub: Hub, peer: socket.socket) -> None:
    drops, stalls, output = hub.drops, hub.stalls, b""
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    transport = _WebSocket(peer) if peer.recv(1, socket.MSG_PEEK) == b"G" else _Socket(peer)
    with closing(Connection(hub)) as connection:
        while True:
            data = transport.read() if select.select([peer], [], [], 0 if output else _TICK_SECONDS)[0] else b""
            with hub.lock:  # so that a dropped connection sees nothing of a recreated hub
                if hub.drops > drops:
                    return
                output = b""
                if hub.stalls == stalls:
                    connection.receive(data)
                    output = connection.pending_output()
            if output:
                transport.write(output)


@contextmanager
def serve_hub(hub: Hub, port: int = 0) -> Iterator[Hub]:
    """Serve `hub` at its `connection_string`. Port 0 takes a free one."""

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            with suppress(ConnectionError):
                _serve_connection(hub, self.request)

    with _Server(("127.0.0.1", port), Handler) as server:
        hub.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=(_TICK_SECONDS,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
            hub.drop_connections()
