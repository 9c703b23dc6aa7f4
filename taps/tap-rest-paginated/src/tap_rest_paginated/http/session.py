"""Adapts the requests library: URLs are sent as they are, responses have a deadline, and bodies can wait on disk."""

import functools
import http.client
import io
import socket
import tempfile
import time
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from requests.structures import CaseInsensitiveDict

from lakehouse_kit import ConnectorError, ErrorKind
from tap_rest_paginated.http.calls import Call

_HEADERS = {**requests.utils.default_headers(), "Accept": "application/json", "User-Agent": "tap-rest-paginated"}


class Session(requests.Session):
    """Gives each whole response a deadline. The timeout of requests covers only one read of the socket."""

    def __init__(self, deadline_seconds: float, connections: int = 1) -> None:
        super().__init__()
        for scheme in ("http://", "https://"):
            self.mount(scheme, _DeadlineAdapter(deadline_seconds, connections))

    def get_redirect_target(self, resp: requests.Response) -> None:
        """The transport follows redirects itself, to check the origin of each."""

    def prepare(self, call: Call) -> requests.PreparedRequest:
        """The library's `prepare_request` takes twice as long, and would send what it finds in ~/.netrc."""
        headers = CaseInsensitiveDict(_HEADERS | ({} if call.body is None else {"Content-Type": "application/json"}))
        headers.update(call.headers)
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()) or value != value.lstrip():
                raise ConnectorError(
                    f"header {name} may hold printable ASCII only.",
                    "Check headers and auth.",
                    kind=ErrorKind.CONFIGURATION,
                )
        request, data = requests.PreparedRequest(), None if call.body is None else call.body.encode()
        request.prepare(call.method, call.url, headers, data=data, auth=lambda same: same, cookies=self.cookies)
        if call.url.isascii() and " " not in call.url:  # requests re-encodes a URL, which breaks signed links
            request.url = call.url
        return request


class Spool(tempfile.SpooledTemporaryFile[bytes]):
    """Holds a downloaded body. A large one waits in a temporary file, so that downloads take little memory."""

    def append(self, chunk: bytes) -> None:
        try:
            self.write(chunk)
            self.flush()
        except OSError as error:
            cause = f"cannot hold a large response in the temporary folder: {error.strerror}."
            raise ConnectorError(cause, "Set TMPDIR to one with room.") from None

    def take(self) -> bytes:
        with self:
            self.seek(0)
            return self.read()


class _DeadlineAdapter(HTTPAdapter):
    def __init__(self, seconds: float, connections: int) -> None:
        super().__init__(pool_maxsize=connections)
        self._seconds = seconds

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        pool.ConnectionCls = _with_deadline(type(pool).ConnectionCls, self._seconds)
        return pool


@functools.cache
def _with_deadline(connection_class: type, seconds: float) -> type:
    """http.client reads the status line, the headers, the body and a proxy's response through `response_class`."""

    class TimedResponse(http.client.HTTPResponse):
        def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
            super().__init__(sock, *args, **kwargs)
            self.fp = io.BufferedReader(_DeadlineReader(sock, self.fp.detach(), time.monotonic() + seconds))

    return type(connection_class.__name__, (connection_class,), {"response_class": TimedResponse})


class _DeadlineReader(io.RawIOBase):
    def __init__(self, sock: socket.socket, raw: io.RawIOBase, deadline: float) -> None:
        self._socket = sock
        self._raw = raw
        self._deadline = deadline
        self._timeout = sock.gettimeout() or float("inf")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError("timed out")
        if left < self._timeout:
            self._socket.settimeout(left)  # urllib3 sets it again for the connection's next request
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()
