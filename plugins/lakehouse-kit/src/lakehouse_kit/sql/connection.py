"""The parts of a connection that need no driver: the server's address, the tunnel, the TLS files, and `--test`."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Generic, TypeVar

from msgspec.structs import replace

from lakehouse_kit.cloud.entra import FixedToken
from lakehouse_kit.cloud.token_cache import TokenCache
from lakehouse_kit.config.private_files import private_folder
from lakehouse_kit.errors import ConnectorError, ErrorKind
from lakehouse_kit.hosts import canonical_host
from lakehouse_kit.sql.errors import STEPS, ConnectError
from lakehouse_kit.sql.settings import DatabaseSettings, SshTunnel

S = TypeVar("S", bound=DatabaseSettings)

TLS_SETTINGS = ("ssl_certificate_authority", "ssl_client_certificate", "ssl_client_private_key")
_PEM = "-----BEGIN"


class BaseSessionFactory(Generic[S]):
    """Owns what a tap's connections share. Closing it closes all that is on its stack, such as the sessions."""

    def __init__(self, settings: S, entra_scope: str) -> None:
        self.settings, self._stack = settings, ExitStack()
        self._tokens = TokenCache(settings.auth, entra_scope) if settings.auth else None

    def worker_settings(self) -> S:
        """Return the settings with which a worker connects now. It gets a token, and never the Entra ID credential."""
        settings, tokens = self.settings, self._tokens
        return replace(settings, auth=FixedToken(token=tokens.get_token().token)) if tokens else settings

    def on_close(self, callback: Callable[[], None]) -> None:
        """Call it before the sessions that are open now are closed."""
        self._stack.callback(callback)

    def close(self) -> None:
        self._stack.close()

    def _open_tunnel(self, ssh: SshTunnel, host: str, port: int) -> int:
        """Return the port on 127.0.0.1 that leads to the server."""
        from lakehouse_kit.sql.tunnel import tunnel  # paramiko is slow to import

        return self._stack.enter_context(tunnel(ssh, host, port, self.settings.connect_timeout_seconds))


def origin(settings: DatabaseSettings, host: str, database: str | None) -> str:
    """Return the source as messages and the audit log name it."""
    ssh = settings.tunnel
    machine = ssh.host if ssh and host in ("localhost", "127.0.0.1", "::1") else host
    return f"{machine}/{database}"


def address(settings: DatabaseSettings, host: str, port: object) -> list[str]:
    """Return any SSH server's host and port, and then the server's own, in canonical form."""
    ssh = settings.tunnel
    jump = [canonical_host(ssh.host or ""), str(ssh.port)] if ssh else []
    return [*jump, canonical_host(host), str(port)]


def ssl_mode(settings: DatabaseSettings, in_url: str | None, *, is_remote: bool) -> str | None:
    """Return the mode to use, or None for the driver's default. A token never leaves the machine without TLS."""
    needs_tls = settings.auth and is_remote
    verifies = settings.ssl_enable or settings.ssl_certificate_authority or needs_tls
    mode = settings.ssl_mode or in_url or ("verify-full" if verifies else None)
    if needs_tls and mode not in ("require", "verify-ca", "verify-full"):
        raise ConnectorError(
            f"ssl_mode {mode} could send auth's token without TLS.", "Use verify-full.", kind=ErrorKind.CONFIGURATION
        )
    return mode


def tls_files(settings: DatabaseSettings, stack: ExitStack) -> dict[str, str]:
    """Return the paths by setting. Drivers read only files, so PEM text gets one that lasts as long as `stack`."""
    for error in _unusable_files(settings):
        raise error
    files = {}
    for setting in TLS_SETTINGS:
        if (value := getattr(settings, setting)) is None:
            continue
        path = Path(value)
        if _PEM in value:
            path = stack.enter_context(private_folder()) / f"{setting}.pem"
            path.touch(0o600)
            path.write_text(value, encoding="utf-8")
        files[setting] = str(path.expanduser())
    return files


def diagnose(settings: DatabaseSettings, *errors: ConnectError) -> tuple[list[ConnectorError], list[str]]:
    """Return these errors and all others that show without signing in, and the steps that could not be checked."""
    found = [errors[0], *_unusable_files(settings), *errors[1:]]
    if ssh := settings.tunnel:
        from lakehouse_kit.sql.tunnel import unusable_keys  # paramiko is slow to import

        found += unusable_keys(ssh)
    later_steps = STEPS[min(STEPS.index(one.step) for one in found) + 1 :]
    return list({str(one): one for one in found}.values()), [step for step in later_steps if step != "SSH"]


def _unusable_files(settings: DatabaseSettings) -> list[ConnectError]:
    return [
        ConnectError("TLS", f"{setting} must be PEM text or an existing file.", "Check the path.")
        for setting in TLS_SETTINGS
        if (value := getattr(settings, setting)) and _PEM not in value and not Path(value).expanduser().is_file()
    ]
