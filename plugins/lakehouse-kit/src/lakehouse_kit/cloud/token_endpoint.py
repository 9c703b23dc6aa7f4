"""Passes our own Entra ID tokens to the Delta library, which takes no credential object and renews no fixed token.

It does renew the tokens of a managed identity, from whichever endpoint it is given. So this serves such an endpoint on
loopback, at a path that only this process knows.
"""

import functools
import json
import secrets
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from lakehouse_kit.cloud.entra import TransientSignInError
from lakehouse_kit.cloud.token_cache import TokenCache
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.runtime.threads import in_background
from lakehouse_kit.secrets import add_secret


@functools.cache
def serve_tokens(tokens: TokenCache) -> str:
    """Serve the cache's tokens until the process ends, and return the endpoint's URL."""
    tokens.get_token()  # a wrong setting then fails with its own remedy, and not as an error of the store
    add_secret(key := secrets.token_hex(32))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if not secrets.compare_digest(self.path.partition("?")[0].encode(), f"/{key}".encode()):
                self.send_error(404)
                return
            try:
                token = tokens.get_token()
                status, body = 200, {"access_token": token.token, "expires_on": str(token.expires_on)}
            except ConnectorError as error:
                status, body = 503 if isinstance(error, TransientSignInError) else 400, {"error": error.cause}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_: Any) -> None:
            """It would print the path."""

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    in_background(server.serve_forever)
    return f"http://127.0.0.1:{server.server_port}/{key}"
