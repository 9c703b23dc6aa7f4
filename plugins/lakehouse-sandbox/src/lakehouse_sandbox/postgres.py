"""A throw-away PostgreSQL server on loopback, from the machine's own binaries."""

import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Postgres:
    programs: Path
    port: int
    host: str = "127.0.0.1"
    user: str = "postgres"
    database: str = "postgres"

    def sql(self, statements: str) -> str:
        """Run SQL, and return its rows with `|` between the values."""
        where = ["--host", self.host, "--port", str(self.port), "--username", self.user, self.database]
        options = ["--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--set", "ON_ERROR_STOP=1"]
        return subprocess.check_output([self.programs / "psql", *options, *where], input=statements, encoding="utf-8")


def find_programs() -> Path | None:
    """The folder of the server's programs, which Debian keeps off PATH."""
    if not shutil.which("pg_config"):
        return None
    folder = Path(subprocess.run(["pg_config", "--bindir"], capture_output=True, text=True).stdout.strip())
    return folder if shutil.which("initdb", path=folder) else None


@contextmanager
def postgres(programs: Path) -> Iterator[Postgres]:
    user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None  # initdb refuses root
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Postgres(programs, probe.getsockname()[1])
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program: str, *arguments: str) -> None:
            command = [str(programs / program), "--pgdata", "data", *arguments]
            subprocess.run(command, check=True, cwd=folder, user=user, stdout=subprocess.DEVNULL)

        run("initdb", "--username", server.user, "--auth", "trust", "--encoding", "UTF8", "--no-locale", "--no-sync")
        settings = f"-p {server.port} -c listen_addresses={server.host} -c unix_socket_directories= -c fsync=off"
        run("pg_ctl", "--log", "log", "--options", settings, "--wait", "start")
        try:
            yield server
        finally:
            run("pg_ctl", "--mode", "immediate", "stop")
