"""Listens for the page's requests, for `serve` and `service`."""

import ipaddress
import logging
import re
import secrets
import socket
from wsgiref.types import WSGIApplication

import waitress

from lakehouse_cli.output import echo
from lakehouse_cli.project.settings import UtilitySettings
from lakehouse_kit import ConnectorError
from lakehouse_kit.cloud.key_vault import resolve_secret


class PageServer:
    def __init__(self, settings: UtilitySettings, host: str, port: int) -> None:
        self.has_own_token = bool((settings.token or "").strip())
        self.token = resolve_secret(settings.token or "").strip() or secrets.token_urlsafe(24)
        if not re.fullmatch(r"[!-~]{16,200}", self.token):
            cause = "The token must be 16 to 200 ASCII characters with no space."
            raise ConnectorError(cause, "Change LAKEHOUSE_TOKEN.")
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server((host, port), family=family)
        except OSError as error:
            cause = f"Cannot listen on {host}:{port} ({error.strerror})."
            raise ConnectorError(cause, "Try --port or --host.") from None
        bound, port = self._listener.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        shown = socket.gethostname() if address.is_unspecified else f"[{host}]" if ":" in host else host
        self.url = f"http://{shown}:{port}/"
        if not address.is_loopback:
            warning = "Other machines can reach this page, and HTTP sends its token in clear. Put TLS in front of it."
            echo(warning, err=True)

    @property
    def link(self) -> str:
        """A browser keeps what follows the # to itself, so the token is in no request line and no proxy's log."""
        return f"{self.url}#token={self.token}"

    def serve(self, app: WSGIApplication) -> None:
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        options = {"threads": 8, "max_request_body_size": 1024, "ident": "lakehouse", "_quiet": True}
        waitress.serve(app, sockets=[self._listener], **options)  # type: ignore[arg-type]
