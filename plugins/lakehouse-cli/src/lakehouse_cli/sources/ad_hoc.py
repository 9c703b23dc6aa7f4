"""Runs a tap outside Meltano, with the project's settings but no state, into a lakehouse that is thrown away.

The real target makes those tables, so their types and values are the ones that a load would give.
"""

import copy
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec

from lakehouse_cli.project.log_parsing import NO_ANSWER, problems_in
from lakehouse_cli.project.meltano_project import Project
from lakehouse_kit import ConnectorError
from lakehouse_kit.config.settings import nearest
from target_lakehouse_delta.public import Lakehouse, TargetSettings

# Each of these makes one of our taps write somewhere, read something other than the source, or wait for more.
_NOT_FOR_TRIALS = ("batch_config", "raw_uri", "replay", "default_replication_method", "follow", "start")
UNDECODABLE = "_undecodable"
_NOT_FOR_STREAMS = ("replication_method", "replication_key", "lookback")
# The loader's settings that decide what a row looks like.
_SHAPING = ("stream_map", "faker_", "flattening_", "validate_records", "on_invalid")


class Trial:
    def __init__(
        self, project: Project, extractor: str, scratch: Path, seconds: float | None = None, *, discover: bool = True
    ) -> None:
        """Discovery has `seconds`, and so has each start."""
        self.name, self._scratch, self._seconds = extractor, scratch, seconds
        capabilities = project.capabilities(extractor)
        self._catalog_option = "--catalog" if "catalog" in capabilities else "--properties"
        self.is_ours = project.is_ours(extractor)
        self.has_catalog = "catalog" in capabilities or "properties" in capabilities
        self._launch = project.launch(extractor, scratch, discover=discover and self.has_catalog, seconds=seconds)
        entries = (self._launch.catalog or {}).get("streams", [])
        #: The streams that the project selects.
        self.streams = {entry["tap_stream_id"]: entry for entry in entries if _root(entry).get("selected", True)}

    def choose(self, stream: str) -> str:
        if stream in self.streams:
            return stream
        for entry in self.streams.values():  # our taps put a failed discovery into the catalog, for the run to report
            if (reason := str(entry["schema"].get("description"))).startswith("Discovery failed: "):
                raise ConnectorError(f"{self.name}: {reason}")
        hint = f"Did you mean {nearest(stream, self.streams)!r}?" if self.streams else "Check its select."
        raise ConnectorError(f"{self.name} selects no stream named {stream!r}. {hint}")

    def keys_of(self, stream: str) -> list[str]:
        entry = self.streams[stream]
        return list(entry.get("key_properties") or _root(entry).get("table-key-properties") or [])

    @contextmanager
    def start(
        self,
        *options: str,
        stream: str | None = None,
        extra: dict[str, Any] | None = None,
    ) -> Iterator["Running"]:
        """With `stream`, the tap reads the whole of that alone. It is killed at its timeout, and on the way out."""
        launch = self._launch
        dropped = _NOT_FOR_TRIALS if self.is_ours and stream is not None else ("batch_config",)
        config = {name: value for name, value in launch.config.items() if name not in dropped} | (extra or {})
        if stream is not None and isinstance(config.get("streams"), dict):
            config["streams"] = _as_snapshots(config["streams"])
        command = [launch.executable, "--config", _json_file(self._scratch, config), *options]
        if stream is not None:
            command += [self._catalog_option, _json_file(self._scratch, self._catalog_of(stream))]
        elif launch.catalog:
            command += [self._catalog_option, _json_file(self._scratch, launch.catalog)]
        with tempfile.TemporaryFile() as log:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=launch.folder,
                    env=launch.env,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
            except OSError as error:
                raise ConnectorError(f"Cannot start {launch.executable}: {error.strerror}.", "Install it.") from None
            with process:
                running = Running(process, log, self._seconds)
                try:
                    yield running
                finally:
                    running.end()

    def _catalog_of(self, stream: str) -> dict[str, Any]:
        """As a snapshot, which needs no bookmark and makes no replication slot."""
        catalog = copy.deepcopy(self._launch.catalog or {})
        for entry in catalog["streams"]:
            root = _root(entry)
            # Without its companion, one bad event would fail an event stream.
            is_wanted = entry["tap_stream_id"] in (stream, stream + UNDECODABLE)
            root["selected"] = entry["selected"] = is_wanted and entry["tap_stream_id"] in self.streams
            root["replication-method"] = entry["replication_method"] = "FULL_TABLE"
            root.pop("replication-key", None)
            entry.pop("replication_key", None)
        return catalog


class Running:
    def __init__(self, process: "subprocess.Popen[bytes]", log: IO[bytes], seconds: float | None) -> None:
        assert process.stdout
        self.output: IO[bytes] = process.stdout
        self.timed_out = False
        self._process, self._log = process, log
        self._timer = threading.Timer(seconds, self._time_out) if seconds else None
        if self._timer:
            self._timer.start()

    def problems(self) -> list[str]:
        """Wait for the tap, and return what it complained of if it failed."""
        if not (code := self._process.wait()):
            return []
        self._log.seek(0)
        said = problems_in(self._log.read().decode(errors="replace"), or_last_line=not self.timed_out)
        if self.timed_out:
            return [*said, NO_ANSWER]
        return said or [f"The tap ended with exit code {code}, and said nothing."]

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._process.kill()

    def _time_out(self) -> None:
        self.timed_out = True
        self._process.kill()


def load(scratch: Path, like: TargetSettings | None, source: IO[bytes]) -> tuple[Lakehouse, list[str]]:
    """Have the target load `source` into a scratch lakehouse. Return that, and the target's problems."""
    settings = msgspec.structs.asdict(like) if like else {}
    config = {name: value for name, value in settings.items() if name.startswith(_SHAPING)}
    config |= {"uri": str(scratch / "lakehouse"), "delete_batch_files": True}
    command = [sys.executable, "-P", "-m", "target_lakehouse_delta", "--config", _json_file(scratch, config)]
    env = {name: value for name, value in os.environ.items() if not name.startswith("MELTANO_")}
    target = subprocess.run(command, stdin=source, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=env)
    said = problems_in(target.stderr.decode(errors="replace")) or [f"The target ended with {target.returncode}."]
    return Lakehouse(TargetSettings(uri=config["uri"])), said if target.returncode else []


def _as_snapshots(settings: dict[str, Any]) -> dict[str, Any]:
    """The PostgreSQL tap's `streams`, which Meltano nests further where a name has a dot."""
    return {
        name: _as_snapshots(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if isinstance(value, dict) or name not in _NOT_FOR_STREAMS
    }


def _root(entry: dict[str, Any]) -> dict[str, Any]:
    """The stream's own metadata."""
    items: Sequence[dict[str, Any]] = entry.get("metadata", [])
    return next((item["metadata"] for item in items if not item["breadcrumb"]), {})


def _json_file(folder: Path, value: Any) -> str:
    with tempfile.NamedTemporaryFile("w", suffix=".json", dir=folder, delete=False) as file:
        json.dump(value, file, default=str)
    return file.name
