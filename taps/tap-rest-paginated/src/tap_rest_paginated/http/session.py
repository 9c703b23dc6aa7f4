"""A requests session in which a whole response has a deadline. The timeout of requests covers only one read."""

import functools
import http.client
import io
import socket
import time
from typing import Any

import requests
from requests.adapters import HTTPAdapter


class Session(requests.Session):
    def __init__(self, deadline_seconds: float, connections: int = 1) -> None:
        super().__init__()
        for scheme in ("http://", "https://"):
            self.mount(scheme, _DeadlineAdapter(deadline_seconds, connections))

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Redirects are followed by the transport, which checks the origin of each."""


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
    """http.client reads the status line, the headers, the body and a proxy's reply through `response_class`."""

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
