"""Starts Meltano before its arguments are known, so that its imports run while the command reads the project."""

import gc
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

Process = Popen[bytes]


def start() -> Process:
    """Start a process that waits for `give_command`. It ends without a run if this one ends first."""
    # -P keeps the modules of the current folder out of it.
    command = [sys.executable, "-P", "-m", __name__]
    return Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)


def give_command(process: Process, arguments: Sequence[str], folder: Path, env: Mapping[str, str], log: str) -> None:
    """Have the process run `meltano` in `folder`. It logs to a file, so that no load depends on a reader."""
    assert process.stdin
    with process.stdin as pipe:
        pipe.write(json.dumps([arguments, str(folder), dict(env), log]).encode())


def _run_meltano() -> None:
    gc.disable()  # what the imports create lives to the end
    from meltano.cli import main

    gc.freeze()
    gc.enable()
    if not (given := sys.stdin.buffer.read()):
        return
    sys.argv[1:], folder, env, log = json.loads(given)
    with Path(log).open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    os.environ.update(env)
    main()


if __name__ == "__main__":
    _run_meltano()
