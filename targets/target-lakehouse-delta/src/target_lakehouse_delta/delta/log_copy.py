"""Keeps a local copy of a remote table's Delta log, so that each file of the log is requested only once.

The Delta library reads the log again for nearly every question, and a checkpoint in a dozen requests. On the copy that
costs nothing. The library also commits there, and `publish` then stores the same files under the same condition as the
library would: that no other writer has made that version.
"""

import atexit
import re
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec
from deltalake import DeltaTable

from lakehouse_kit import ConnectorError, private_folder
from target_lakehouse_delta.storage.store import Store, side_by_side

_LOG = "_delta_log"
_HINT = f"{_LOG}/_last_checkpoint"
_ENTRY_OR_CHECKPOINT = re.compile(rf"{_LOG}/(\d{{20}})\.(json|checkpoint\.[^/]*(?:parquet|json))")
_CHECKPOINT_PART = re.compile(r"(.*\.checkpoint)\.\d{10}\.(\d{10})\.parquet")
#: Files by their path within the table's folder, each with its ETag.
Files = dict[str, str | None]


class LogCopy:
    """The newest checkpoint of one table and the log entries from there on, in a temporary folder."""

    def __init__(self, store: Store, path: str) -> None:
        self._store, self._path = store, path
        self._log: Files = {}  # the files of the copy that the store has too
        self._downloaded: set[str] = set()  # data files

    @cached_property
    def folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(dir=_parent_folder()))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def refresh(self) -> DeltaTable | None:
        """Bring the copy up to date, and open it. Return None if there is no table. Raise if it cannot be copied."""
        known, self._log = self._log, {}  # after an error the next call starts over
        if not self.folder.is_dir():  # a folder that a download made again would not be private
            raise OSError("the temporary folder was removed")
        listed = self._list_from(_newest(known)) if known else {}
        last = entry_path(_newest(known))
        if not (known.get(last) and listed.get(last) == known[last]):  # the log was cleaned, or is another table's
            known, listed = {}, self._list_from_checkpoint()
        wanted = _from_last_checkpoint(known | listed)
        known = dict(known.items() & wanted.items())
        self._keep_only(known)
        side_by_side(self._download, [name for name in wanted if name not in known])
        delta = DeltaTable(self.folder) if wanted else None
        if delta and delta.version() != _newest(wanted):
            raise OSError("the log has a gap")
        self._log = wanted
        return delta

    def download(self, paths: Iterable[str]) -> None:
        """Add data files to the copy until its next commit or refresh, so that the library can read their rows."""
        missing = set(paths) - self._downloaded
        self._downloaded |= missing
        try:
            side_by_side(self._download, list(missing))
        except Exception:
            self._downloaded -= missing
            raise

    def upload_data(self) -> None:
        """Store the data files of the commits that the library has made in the copy."""
        added = (path for name in self._unpublished() if _is_entry(name) for path in added_paths(self.folder / name))
        paths = [path for path in added if (self.folder / path).is_file()]  # a writer may store its files itself
        side_by_side(lambda path: self._store.put(f"{self._path}/{path}", self.folder / path), paths)
        for path in paths:
            (self.folder / path).unlink()
        if any(not name.startswith(f"{_LOG}/") for name in set(self._names()) - self._downloaded):
            raise OSError("the copy has a data file that no commit names")

    def publish(self) -> None:
        """Store those commits. Raise if another writer has committed first, or if the store does not confirm them."""
        names = sorted(self._unpublished(), key=lambda name: (not _is_entry(name), name == _HINT, name))
        if names:
            self._refuse_other_table()
        for name in names:
            content = (self.folder / name).read_bytes()
            result = self._store.files.put(
                f"{self._path}/{name}", content, mode="create" if _is_entry(name) else "overwrite", use_multipart=False
            )
            if _ENTRY_OR_CHECKPOINT.fullmatch(name):
                self._log[name] = _e_tag(result)

    def read(self, name: str) -> bytes | None:
        """Return a file of the store's log, if the copy has it."""
        return (self.folder / name).read_bytes() if name in self._log else None

    def discard_data(self) -> None:
        """Remove all but the log. The names of partition folders are the user's data too."""
        self._downloaded = set()
        with suppress(OSError):  # the commit may be durable already
            for path in [path for path in self.folder.iterdir() if path.name != _LOG]:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()

    def _refuse_other_table(self) -> None:
        """The next version is also free in a log that was deleted, so check that the one before it is still there."""
        last = max(self._log)
        with suppress(FileNotFoundError):
            if self._store.files.get(f"{self._path}/{last}").bytes() == self.read(last):
                return
        raise ConnectorError(f"{self._path} was dropped or replaced during the load.", "Run again.")

    def _list_from_checkpoint(self) -> Files:
        try:
            version = int(msgspec.json.decode(self._store.files.get(f"{self._path}/{_HINT}").bytes())["version"])
        except (FileNotFoundError, msgspec.DecodeError):
            return self._list_from(0)
        listed = self._list_from(version)
        if not any(_version(name) == version and not _is_entry(name) for name in listed):
            raise OSError("_last_checkpoint names a checkpoint that is gone")
        return listed

    def _list_from(self, version: int) -> Files:
        log = f"{self._path}/{_LOG}"
        items = self._store.files.list(log, offset=f"{log}/{version:020}" if version else None).collect()
        files = {f"{_LOG}/{item['path'].rpartition(f'/{_LOG}/')[2]}": item for item in items}
        if any(name.startswith(f"{_LOG}/_sidecars/") for name in files):  # the library may miss them only later
            raise OSError("a checkpoint has sidecar files")
        checkpoints = [name for name in files if _ENTRY_OR_CHECKPOINT.fullmatch(name) and not _is_entry(name)]
        # The library passes over an unfinished checkpoint, and would take the entries after it for the whole table.
        finished = _with_all_parts([name for name in checkpoints if files[name]["size"]])
        return {name: _e_tag(files[name]) for name in (*filter(_is_entry, files), *finished)}

    def _download(self, name: str) -> None:
        if not (file := (self.folder / name).resolve()).is_relative_to(self.folder):
            raise OSError("the log names a file outside the table's folder")
        response = self._store.files.get(f"{self._path}/{name}")
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as output:
            output.writelines(response)

    def _keep_only(self, log: Files) -> None:
        self.discard_data()
        for name in set(self._names()) - log.keys():
            (self.folder / name).unlink()

    def _unpublished(self) -> list[str]:
        return [name for name in self._names() if name.startswith(f"{_LOG}/") and name not in self._log]

    def _names(self) -> Iterator[str]:
        return (file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*") if file.is_file())


def entry_path(version: int, suffix: str = "json") -> str:
    """Return the path of a log entry within the table's folder."""
    return f"{_LOG}/{version:020}.{suffix}"


def actions_in(entry: bytes, kind: str) -> Iterator[dict[str, Any]]:
    """Yield a log entry's actions of one kind, such as `add`."""
    name = f'"{kind}"'.encode()
    return filter(None, (msgspec.json.decode(line).get(kind) for line in entry.splitlines() if name in line))


def added_paths(entry: Path) -> list[str]:
    """Return the paths of the files that a local log entry adds."""
    content = entry.read_bytes()
    return [unquote(file["path"]) for kind in ("add", "cdc") for file in actions_in(content, kind)]


def _with_all_parts(checkpoints: list[str]) -> list[str]:
    """Leave out the files of each multi-part checkpoint that lacks a part."""
    parts = {name: found.groups() for name in checkpoints if (found := _CHECKPOINT_PART.fullmatch(name))}
    counts = Counter(parts.values())
    return [name for name in checkpoints if name not in parts or counts[parts[name]] == int(parts[name][1])]


def _from_last_checkpoint(files: Files) -> Files:
    start = max((_version(name) for name in files if not _is_entry(name)), default=0)
    return {name: e_tag for name, e_tag in files.items() if _version(name) >= start}


def _newest(files: Files) -> int:
    return max(map(_version, files), default=0)


def _version(name: str) -> int:
    return int(name.removeprefix(f"{_LOG}/")[:20])


def _is_entry(name: str) -> bool:
    return bool((found := _ENTRY_OR_CHECKPOINT.fullmatch(name)) and found[2] == "json")


def _e_tag(response: Any) -> str | None:
    """Azure puts an ETag in quotes in a header, but not in a listing."""
    return (response["e_tag"] or "").strip('"') or None


@cache
def _parent_folder() -> Path:
    """Return a folder that lasts until the process ends."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(private_folder()).resolve()
