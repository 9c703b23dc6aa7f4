"""A real Dask scheduler with two workers, all on loopback."""

import json
import os
import subprocess

from tests.support.programs import BIN, wait_for

# Dask finds its own address by connecting a UDP socket to a public one, unless it is told its host.
ONLY_LOOPBACK = """
import os, sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.bind") and arguments[1][0] not in ("127.0.0.1", "::1", "localhost"):
        print("NOT LOOPBACK", arguments[1], file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(refuse)
"""


class Cluster:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        (folder / "sitecustomize.py").write_text(ONLY_LOOPBACK)
        self.env = {"PYTHONPATH": str(folder)}
        self._start("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        options = ["--nthreads", "1", "--no-nanny", "--scheduler-file", "scheduler.json"]
        self.workers = [self._start("worker", *options) for _ in range(2)]
        wait_for(lambda: self.log.count("Registered to") == 2, "the workers")
        self.address = json.loads((folder / "scheduler.json").read_text())["address"]

    def _start(self, *arguments):
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        env = os.environ | self.env | {"DASK_LOGGING__DISTRIBUTED": "debug", "TMPDIR": str(self._folder)}
        log = self._stack.enter_context((self._folder / "log").open("a"))
        process = subprocess.Popen([BIN / "dask", *arguments, *local], cwd=self._folder, env=env, stderr=log)
        self._stack.callback(self._stack.enter_context(process).kill)
        return process

    @property
    def log(self):
        return (self._folder / "log").read_text()
