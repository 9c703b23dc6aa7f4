"""Writes `data` with the executables of a release: python -m tests.release_3b73a1c.write <its .venv/bin>"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lakehouse_sandbox.server import serve
from tests.release_3b73a1c import sources
from tests.support.programs import PIPES, send, wait_for
from tests.support.singer import receipt, records, schema


def leave_open_run(pipelines):
    """Kill the target between two commits, and put a neutral host name in the file that it leaves."""
    target = subprocess.Popen(pipelines.target_command(max_commit_interval=0.01), **PIPES)
    opening, checkpoint = (receipt("running", rows, "changes", "returns") for rows in (None, 2))
    send(target, opening, schema("returns", ["id"]), records([1, 2], "returns"), checkpoint)
    target.stdout.readline()  # the STATE, which follows the commit
    target.kill()
    target.wait()
    (file,) = wait_for(lambda: list(pipelines.folder.glob("lakehouse/Files/_lakehouse/open_runs/*")), "the open run")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"host": "another-machine"}))


def write(programs, data):
    with tempfile.TemporaryDirectory() as scratch:
        pipelines = sources.Pipelines(programs, Path(scratch, "data"), Path(scratch))
        with serve(sources.Shop()) as url:
            pipelines.sync_api(url)
        with sources.database() as server:
            pipelines.sync_database(server)
        with sources.event_hub() as hub:
            pipelines.sync_hub(hub)
        pipelines.load(*sources.plain_singer(1, [1, 2, 3])).ok()
        leave_open_run(pipelines)
        shutil.rmtree(data, ignore_errors=True)
        shutil.copytree(pipelines.folder, data)


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(__file__).with_name("data"))
