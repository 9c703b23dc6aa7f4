"""An HTTP server on loopback that responds with a plain function."""

import json
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit


class Request(NamedTuple):
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self) -> str:
        return urlsplit(self.target).path

    @property
    def params(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.target).query))

    @property
    def origin(self) -> str:
        return f"http://{self.headers['Host']}"


@dataclass(frozen=True)
class Reply:
    """A body of bytes goes out as it is, and any other as JSON."""

    body: Any = b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    cut_after: int | None = None  # drop the connection after this many bytes of the body


App = Callable[[Request], Reply]


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError | ssl.SSLError):
            super().handle_error(request, client_address)


@contextmanager
def serve(app: App, port: int = 0, tls: ssl.SSLContext | None = None) -> Iterator[str]:
    """Run `app` and yield its URL. Port 0 takes a free one."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def respond(self) -> None:
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = app(Request(self.command, self.path, self.headers, sent))
            body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
            self.send_response(reply.status)
            defaults = {"Content-Type": "application/json", "Content-Length": str(len(body))}
            for name, value in (defaults | reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: reply.cut_after])
            self.close_connection |= reply.cut_after is not None

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with listen(Handler, port, tls) as port:
        yield f"http{'s' if tls else ''}://127.0.0.1:{port}"


@contextmanager
def listen(handler: Callable[..., Any], port: int, tls: ssl.SSLContext | None = None) -> Iterator[int]:
    """Call `handler(socket, address, server)` in a thread for each connection to a loopback port. Yield the port."""
    with _Server(("127.0.0.1", port), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
