"""tap-eventhub piped into the target, with the state kept from run to run as an orchestrator would."""

import json
import os
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from azure.eventhub import EventHubProducerClient

from lakehouse_kit.config.settings import parse_settings
from tap_eventhub.hub.client import Client
from tap_eventhub.settings import TapSettings
from tests.support.programs import BIN, Result, json_file, run, wait_for

POSITION = ("_eh_partition_id", "_eh_sequence_number", "_eh_row")
SKIPPING_CLOCK = [sys.executable, "-P", Path(__file__).with_name("skipping_clock.py")]


def numbered(ids):
    return [b'{"id": %d}' % number for number in ids]


def client_of(hub, **settings):
    return Client(parse_settings(TapSettings, {"connection_string": hub.connection_string} | settings))


def produce(hub, events):
    with EventHubProducerClient.from_connection_string(hub.connection_string) as producer:
        producer.send_batch(events, partition_id="0")


@dataclass
class Running:
    pipeline: "Pipeline"
    tap: subprocess.Popen
    target: subprocess.Popen
    folder: Path

    def log(self, name="tap"):
        return (self.folder / f"{name}.log").read_text()

    def wait(self):
        """The tap's and the target's results. The last STATE is kept, also after a failure."""
        codes = self.tap.wait(120), self.target.wait(120)
        states = (self.folder / "states").read_bytes().split(b"\n")[:-1]
        if states:
            self.pipeline.state = json.loads(states[-1])
        return Result(codes[0], b"", self.log()), Result(codes[1], b"", self.log("target"))

    def ok(self):
        tap, target = self.wait()
        tap.ok(), target.ok()
        return tap

    def failed(self, *words):
        """The tap fails with these words, and so do the target and the audit row."""
        tap, target = self.wait()
        tap.failed(*words), target.failed(*words)
        assert self.pipeline.audit("execution_status") == "Failed"
        return tap

    def stop(self):
        self.tap.terminate()
        return self.ok()

    def skip_a_minute(self):
        with (self.folder / "skipped").open("a") as skipped:
            skipped.write(".")

    def time_out_each_link(self):
        """Until the tap ends. Nothing shows when it has seen a link attach, so each has longer for that."""
        seen = set()

        def has_ended():
            for reader in set(self.pipeline.hub.readers) - seen:
                time.sleep(0.4 * len(seen))
                seen.add(reader)
                self.skip_a_minute()
            return self.tap.poll() is not None

        wait_for(has_ended, "the tap to end")


class Pipeline:
    def __init__(self, hub, lakehouse):
        self.hub, self.lakehouse = hub, lakehouse
        self.state = {}
        self.processes = []

    def command(self, *args, **settings):
        config = {"connection_string": self.hub.connection_string} | settings
        state = ["--state", json_file(self.lakehouse.folder, self.state)] if self.state else []
        return [BIN / "tap-eventhub", "--config", json_file(self.lakehouse.folder, config), *state, *args]

    def tap(self, *args, env=None, **settings):
        return run(self.command(*args, **settings), env=env)

    def start(self, target=None, env=None, skips_time=False, **settings):
        folder = self.lakehouse.folder / uuid.uuid4().hex
        folder.mkdir()
        loader = self.lakehouse.command(**{"max_commit_interval": 0.1} | (target or {}))
        command = self.command(**settings)
        if skips_time:
            (folder / "skipped").touch()
            command[:1] = [*SKIPPING_CLOCK, folder / "skipped"]
        with (
            (folder / "tap.log").open("w") as tap_log,
            (folder / "target.log").open("w") as target_log,
            (folder / "states").open("w") as states,
        ):
            tap = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=tap_log, env=os.environ | (env or {}))
            loading = subprocess.Popen(loader, stdin=tap.stdout, stdout=states, stderr=target_log)
        tap.stdout.close()
        self.processes += [tap, loading]
        return Running(self, tap, loading, folder)

    def load(self, **settings):
        return self.start(**settings).ok()

    def fail(self, *words, **settings):
        return self.start(**settings).failed(*words)

    def rows(self, table="sales"):
        rows = self.lakehouse.rows(table, by=None) if self.lakehouse.has(table) else []
        return sorted(rows, key=lambda row: [row[name] for name in POSITION])

    def ids(self):
        return sorted(row["id"] for row in self.rows())

    def wait_for_ids(self, ids):
        wait_for(lambda: len(self.ids()) >= len(ids), f"{len(ids)} rows")
        assert self.ids() == list(ids)

    def audit(self, column, stream="sales"):
        return [row for row in self.lakehouse.audit() if row["stream"] == stream][-1][column]
