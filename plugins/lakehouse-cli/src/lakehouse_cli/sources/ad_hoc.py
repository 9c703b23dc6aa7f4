"""Runs a tap outside Meltano, with the project's settings but no state."""

import copy
import json
import os
import sys
import tempfile
import threading
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import IO, Any, cast

import psutil

from lakehouse_cli.project.log_parsing import TIMED_OUT, Metric, errors_in, metrics_in
from lakehouse_cli.project.meltano_project import Launch, Project
from lakehouse_cli.project.settings import map_strings
from lakehouse_kit import ConnectorError, Settings, nearest, start_time

Json = dict[str, Any]


class AdHocTap:
    """An extractor as Meltano would start it. `seconds` is the timeout of discovery, and of each run."""

    def __init__(self, project: Project, name: str, scratch: Path, seconds: float | None, *, discover: bool) -> None:
        self.name, self._seconds = name, seconds
        self._scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._launch = project.launch(name, self._scratch, discover=discover, seconds=seconds)
        self._capabilities, self.has_catalog = project.capabilities(name), self._launch.catalog is not None
        self._catalog = self._launch.catalog or {}
        entries = self._catalog.get("streams", [])
        #: The catalog entries of the streams that the project selects.
        self.streams = {entry["tap_stream_id"]: entry for entry in entries if _metadata(entry).get("selected", True)}
        #: For each stream that takes another's bad rows, that other stream.
        self.dead_letter_of = {name: _metadata(entry).get("dead-letter-of") for name, entry in self.streams.items()}
        #: Whether the tap takes the kit's setting `ad_hoc`. Any other tap might refuse it.
        self.is_kit_tap = project.is_kit_tap(name) or any(_metadata(entry).get("supports-ad-hoc") for entry in entries)
        self._config = {name: value for name, value in self._launch.config.items() if name != "batch_config"}
        self.stream_maps: Json | None = self._config.get("stream_maps")
        if not self.is_kit_tap:  # a LOG_BASED read, even under --test, would move the real load's replication slot
            self._config = map_strings(self._config, lambda text: "FULL_TABLE" if text == "LOG_BASED" else text)

    def known_stream(self, stream: str) -> str:
        if stream in self.streams:
            return stream
        from singer_sdk.singerlib import Catalog  # slow to import

        from lakehouse_kit import discovery

        for reason in discovery.errors_in(Catalog.from_dict(self._catalog), 0).values():
            raise ConnectorError(f"{self.name}: Discovery failed: {reason}")
        remedy = f"Did you mean {nearest(stream, self.streams)!r}?" if self.streams else "Check its select."
        raise ConnectorError(f"{self.name} selects no stream named {stream!r}.", remedy)

    def primary_keys(self, stream: str) -> list[str]:
        entry = self.streams[stream]
        return list(entry.get("key_properties") or _metadata(entry).get("table-key-properties") or [])

    def replication_key(self, stream: str) -> str | None:
        """The one that the catalog names, or else the only one that it allows."""
        entry = self.streams[stream]
        chosen = _metadata(entry).get("replication-key") or entry.get("replication_key")
        keys = [chosen] if chosen else _metadata(entry).get("valid-replication-keys") or []
        return str(keys[0]) if len(keys) == 1 else None

    @property
    def start_time(self) -> datetime | None:
        """Its `start_date`. Another project's tap may have one in a format of its own, which gives None."""
        with suppress(ConnectorError):
            return start_time(Settings(start_date=self._config.get("start_date")))
        return None

    def test(self) -> list[str]:
        """Test the connection, and return the tap's errors."""
        return self._test()[0]

    def test_metrics(self) -> list[Metric]:
        """Return the metrics that a test logs, even if it fails."""
        return self._test()[1]

    def _test(self) -> tuple[list[str], list[Metric]]:
        # Taps on the SDK have --test. Discovery is the nearest thing that the others have.
        option = "--test" if {"about", "test"} & set(self._capabilities) else "--discover"
        with self._start(self._config, self._catalog if self.is_kit_tap else None, option) as process:
            for _ in process.output:
                pass
            return process.errors(), metrics_in(process.log())

    def sends_receipts(self) -> bool:
        """Whether the tap is built on the kit. If neither its definition nor a catalog tells, its --about does."""
        if self.is_kit_tap or self.streams or "about" not in self._capabilities:
            return self.is_kit_tap
        try:
            with self._start(self._config, None, "--about", "--format=json") as process:
                return "ad_hoc" in json.load(process.output)["settings"]["properties"]
        except (ConnectorError, ValueError, KeyError, TypeError):
            return False

    def read(self, *streams: str | None, **settings: Any) -> "closing[TapProcess]":
        """Read `streams` as snapshots, or with None a tap that has no catalog. Only kit taps get `settings`."""
        config = self._config | settings | {"ad_hoc": True} if self.is_kit_tap else self._config
        return self._start(config, self._snapshot_catalog(set(streams)) if any(streams) else None)

    def _start(self, config: Json, catalog: Json | None, *options: str) -> "closing[TapProcess]":
        arguments = ["--config", json_file(self._scratch, config), *options]
        if catalog:
            option = "--catalog" if "catalog" in self._capabilities else "--properties"
            arguments += [option, json_file(self._scratch, catalog)]
        return closing(TapProcess(self._launch, arguments, self._seconds))

    def _snapshot_catalog(self, streams: set[str | None]) -> Json:
        """Select `streams` as FULL_TABLE, which needs no bookmark and makes no replication slot."""
        catalog = copy.deepcopy(self._catalog)
        for entry in catalog["streams"]:
            name, metadata = entry["tap_stream_id"], _metadata(entry)
            # Without its dead-letter stream, one bad event would fail an event stream.
            metadata["selected"] = entry["selected"] = not streams.isdisjoint((name, self.dead_letter_of.get(name)))
            metadata["replication-method"] = entry["replication_method"] = "FULL_TABLE"
            metadata.pop("replication-key", None)
            entry.pop("replication_key", None)
        return catalog


class TapProcess:
    """A running tap. It is killed at its timeout, and by `close`."""

    def __init__(self, launch: Launch, arguments: list[str], seconds: float | None) -> None:
        self._log, self._timed_out = tempfile.TemporaryFile(), False  # noqa: SIM115
        command = [launch.executable, *arguments]
        # A launcher may find with-receipts nowhere but beside this command.
        env = launch.env | {"PATH": os.pathsep.join([launch.env["PATH"], str(Path(sys.executable).parent)])}
        try:
            self._tap = Popen(command, cwd=launch.folder, env=env, stdin=DEVNULL, stdout=PIPE, stderr=self._log)
        except OSError as error:
            raise ConnectorError(f"Cannot start {launch.executable}: {error.strerror}.", "Install it.") from None
        self.output = cast("IO[bytes]", self._tap.stdout)
        self._timer = threading.Timer(seconds or threading.TIMEOUT_MAX, self._time_out)
        self._timer.start()

    def errors(self, wait_seconds: float | None = None) -> list[str]:
        """Wait for the tap, and return its errors if it has failed."""
        with suppress(TimeoutExpired):
            self._tap.wait(wait_seconds)
        if not (code := self._tap.returncode):
            return []
        errors = errors_in(self.log(), or_last_line=not self._timed_out)
        return errors + [TIMED_OUT] * self._timed_out or [f"The tap ended with exit code {code}, and logged nothing."]

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        self._timer.cancel()
        with self._log, self._tap:
            self._kill()

    def _time_out(self) -> None:
        self._timed_out = True
        self._kill()

    def _kill(self) -> None:
        """Kill its children too. Under with-receipts or a script, the tap itself is one of them."""
        children = []
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(self._tap.pid).children(recursive=True) if self._tap.poll() is None else []
        self._tap.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()


def json_file(folder: Path, value: Any) -> str:
    with tempfile.NamedTemporaryFile("w", suffix=".json", dir=folder, delete=False) as file:
        json.dump(value, file, default=str)
    return file.name


def _metadata(entry: Json) -> Json:
    return next((item["metadata"] for item in entry.get("metadata", []) if not item["breadcrumb"]), {})
