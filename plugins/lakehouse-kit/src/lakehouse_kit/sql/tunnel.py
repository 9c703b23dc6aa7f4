"""Forwards a loopback port to the database through an SSH server, whose host key must be known."""

import io
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from lakehouse_kit.errors import ErrorKind, describe
from lakehouse_kit.runtime.threads import in_background
from lakehouse_kit.sql.errors import ConnectError
from lakehouse_kit.sql.settings import SshTunnel

_CHUNK_BYTES = 1 << 18


@contextmanager
def tunnel(ssh: SshTunnel, host: str, port: int, timeout: int) -> Iterator[int]:
    """Yield the local port."""
    logging.getLogger("paramiko").setLevel(logging.CRITICAL)  # it logs a traceback for each error that it raises
    with paramiko.SSHClient() as client, socket.create_server(("127.0.0.1", 0)) as listener:
        transport = _sign_in(client, ssh, timeout)

        def open_channel() -> paramiko.Channel:
            return transport.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=timeout)

        try:
            open_channel().close()
        except paramiko.SSHException as error:
            cause = f"the SSH server {ssh.host} cannot reach {host}:{port} ({describe(error)})."
            remedy = "Check host and port as that server sees them, and that it allows TCP forwarding."
            raise ConnectError("Network", cause, remedy) from None

        def accept() -> None:
            with suppress(OSError):
                while local := listener.accept()[0]:
                    try:
                        in_background(partial(_forward, local, open_channel()))
                    except (paramiko.SSHException, EOFError):
                        local.close()

        in_background(accept)
        yield listener.getsockname()[1]


def unusable_keys(ssh: SshTunnel) -> Iterator[ConnectError]:
    private_key = partial(_private_key, password=ssh.private_key_password)
    for read, text in ((_public_key, ssh.host_key), (private_key, ssh.private_key)):
        try:
            if text:
                read(text)
        except ConnectError as error:
            yield error


def _forward(local: socket.socket, remote: paramiko.Channel) -> None:
    """Use a thread each way. To `select` a channel, paramiko makes a pipe, which it may use after closing it."""
    local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def outward() -> None:
        _pump(local.recv, remote.sendall)
        with suppress(OSError, EOFError):
            remote.close()

    with local:
        sending = in_background(outward)
        _pump(remote.recv, local.sendall)
        with suppress(OSError):
            local.shutdown(socket.SHUT_RDWR)
        sending.result()


def _pump(receive: Callable[[int], bytes], send: Callable[[bytes], None]) -> None:
    with suppress(OSError, EOFError):
        while data := receive(_CHUNK_BYTES):
            send(data)


class _RefuseUnknownHost(paramiko.MissingHostKeyPolicy):
    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        line = f"{key.get_name()} {key.get_base64()}"
        remedy = f"If its administrator confirms {key.fingerprint}, set ssh_tunnel.host_key to: {line}"
        raise ConnectError("SSH", f"the host key of {hostname} is unknown.", remedy)


def _sign_in(client: paramiko.SSHClient, ssh: SshTunnel, timeout: int) -> paramiko.Transport:
    assert ssh.host and ssh.private_key
    try:
        link = socket.create_connection((ssh.host, ssh.port), timeout)  # before the keys, so that `--test` tries both
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # so that a lost keepalive ends the link
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 60_000)
        if ssh.host_key:
            key = _public_key(ssh.host_key)
            client.get_host_keys().add(ssh.host if ssh.port == 22 else f"[{ssh.host}]:{ssh.port}", key.get_name(), key)
        else:
            client.load_system_host_keys()
        client.set_missing_host_key_policy(_RefuseUnknownHost)
        private_key = _private_key(ssh.private_key, ssh.private_key_password)
        client.connect(
            ssh.host, ssh.port, ssh.username, pkey=private_key, sock=link, allow_agent=False, look_for_keys=False
        )
    except paramiko.BadHostKeyException as error:
        cause = f"{ssh.host} shows the host key {error.key.fingerprint}, not the expected one, so nothing was sent."
        remedy = "Ask its administrator whether it has changed, then correct ssh_tunnel.host_key or known_hosts."
        raise ConnectError("SSH", cause, remedy) from None
    except paramiko.AuthenticationException:
        cause = f"{ssh.host} refused the key of {ssh.username!r}."
        raise ConnectError(
            "SSH", cause, "Check ssh_tunnel.username and its authorized_keys.", kind=ErrorKind.ACCESS_DENIED
        ) from None
    except (OSError, EOFError, paramiko.SSHException) as error:
        cause = f"cannot reach the SSH server {ssh.host}:{ssh.port} ({describe(error)})."
        raise ConnectError("Network", cause, "Check ssh_tunnel.host.") from None
    transport = client.get_transport()
    assert transport
    transport.set_keepalive(30)
    return transport


def _public_key(text: str) -> paramiko.PKey:
    """Read a line of a .pub file, or of known_hosts."""
    for line in (f"host {text.strip()}", text.strip()):
        with suppress(InvalidHostKey, paramiko.SSHException, ValueError):
            if (entry := HostKeyEntry.from_line(line)) and entry.key:
                return entry.key
    raise ConnectError("SSH", "ssh_tunnel.host_key is not a public key.", "Give a line such as: ssh-ed25519 AAAA…")


def _private_key(text: str, password: str | None) -> paramiko.PKey:
    with suppress(OSError, ValueError):
        text = text if "-----BEGIN" in text else Path(text).expanduser().read_text(encoding="utf-8-sig")
    for kind in (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey):
        with suppress(paramiko.SSHException, ValueError, IndexError):
            return kind.from_private_key(io.StringIO(text), password)
    cause = "ssh_tunnel.private_key is not an Ed25519, ECDSA or RSA key that can be read."
    raise ConnectError("SSH", cause, "Check its text or path, and private_key_password.")
