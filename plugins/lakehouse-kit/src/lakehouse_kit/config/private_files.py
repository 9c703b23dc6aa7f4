"""Temporary files that hold secrets or rows. Only their user can read them, and a later run removes a killed one's."""

import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

_PREFIX = "lakehouse-private-"
_OWNER = ".owner"
_MELTANO_CONFIGS = "*.config.json"


class Owner(msgspec.Struct, frozen=True, kw_only=True):
    """A process, told from a later one with the same id by when it started."""

    host: str
    pid: int
    process_started: float

    @classmethod
    def of(cls, pid: int) -> "Owner":
        import psutil

        return Owner(host=socket.gethostname(), pid=pid, process_started=psutil.Process(pid).create_time())

    @property
    def is_local(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def has_ended(self) -> bool:
        """False for a process on another machine, of which nothing is known."""
        import psutil

        try:
            process = psutil.Process(self.pid)
            is_gone = process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - self.process_started) > 60
        except psutil.NoSuchProcess:
            is_gone = True
        return self.is_local and is_gone


@contextmanager
def private_folder() -> Iterator[Path]:
    """An empty temporary folder."""
    remove_abandoned_folders()
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name:
        Path(name, _OWNER).write_bytes(msgspec.json.encode(Owner.of(os.getpid())))
        (folder := Path(name, "files")).mkdir()
        yield folder


def remove_abandoned_folders() -> None:
    for owner_file in _abandoned(folder / _OWNER for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*")):
        shutil.rmtree(owner_file.parent, ignore_errors=True)


def protect_meltano_config(path: str) -> None:
    """Meltano writes each plugin's config, secrets included, for all to read, and leaves it behind if it is killed."""
    config, project = Path(path).absolute(), os.environ.get("MELTANO_PROJECT_ROOT")
    runs = Path(os.environ.get("MELTANO_SYS_DIR_ROOT") or Path(project or "", ".meltano"), "run").absolute()
    if not (project and config.match(_MELTANO_CONFIGS) and config.resolve().is_relative_to(runs.resolve())):
        return
    with suppress(OSError):  # they may be another user's
        mode = runs.stat().st_mode  # the next run's files are then private from the start. A shared project stays so
        runs.chmod(mode & ~stat.S_IRWXO & ~(0 if mode & stat.S_IWGRP else stat.S_IRWXG))
    with suppress(OSError):
        for owner_file in _abandoned(runs.rglob(f"{_MELTANO_CONFIGS}{_OWNER}")):
            owner_file.with_suffix("").unlink(missing_ok=True)
            owner_file.unlink(missing_ok=True)
    with suppress(OSError):
        owner = msgspec.json.encode(_meltano_process())
        # A job has a folder of its own, with the configs of other people's plugins too.
        for file in config.parent.glob(_MELTANO_CONFIGS) if "elt" in config.parent.parts[-3:] else [config]:
            file.chmod(0o600)
            file.with_name(file.name + _OWNER).write_bytes(owner)


def is_ours(path: Path) -> bool:
    return not hasattr(os, "getuid") or path.lstat().st_uid == os.getuid()


def _meltano_process() -> Owner:
    import psutil

    parents = psutil.Process().parents()
    with suppress(psutil.Error, StopIteration):  # a script may stand between Meltano and the plugin
        return Owner.of(next(one for one in parents if any(map(_names_meltano, one.cmdline()[:4]))).pid)
    return Owner.of(os.getppid())


def _names_meltano(argument: str) -> bool:
    return Path(argument).stem == "meltano" or "meltano.cli" in argument


def _abandoned(owner_files: Iterable[Path]) -> Iterator[Path]:
    for file in list(owner_files):
        with suppress(OSError, msgspec.DecodeError):
            if is_ours(file) and msgspec.json.decode(file.read_bytes(), type=Owner).has_ended:
                yield file
