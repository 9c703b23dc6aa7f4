"""The service's status page."""

import threading
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from lakehouse_cli.page.app import create_app
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.service.log import ServiceLog


class LazyPage:
    """Opens the lakehouse at the first request, since the schedules and alerts must work while it is down."""

    def __init__(self, context: CliContext, token: str, log: ServiceLog) -> None:
        self._context, self._token, self._log = context, token, log
        self._app: WSGIApplication | None = None
        self._opening = threading.Lock()

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        with self._opening, self._log.catching("page"):
            self._app = self._app or create_app(self._context, self._token)
        if self._app is not None:
            return self._app(environ, start_response)
        start_response("503 Service Unavailable", [("Content-Type", "text/plain; charset=utf-8")])
        return [b"The lakehouse cannot be opened. The service's log says why."]  # this request has shown no token
