"""The `with-receipts` command: starts the tap, and hands its output to `lakehouse_kit.with_receipts`.

This module is outside the package because importing the kit takes a third as long as a small tap's whole run. It starts
the tap first, so that the two start up at the same time. For the same reason it does without pathlib, tempfile and
typing.
"""

# ruff: noqa: PTH110, PTH113, PTH118, PTH123

import gc
import json
import os
import re
import signal
import sys
from contextlib import ExitStack
from importlib.util import find_spec, module_from_spec
from subprocess import PIPE, Popen

USAGE = """Usage: with-receipts TAP [its arguments]

Runs a Singer tap, and adds receipts to its output. target-lakehouse-delta then replaces the tables of its full-table
streams, upserts or appends its incremental ones, and fails the load if the tap crashes."""

_STATE_KEY = "with_receipts"  # `WRAPPER_KEY` in the kit's protocol
_NO_SYNC_OPTIONS = {"--about", "--discover", "--help", "--test"}
_NO_SYNC_FLAGS = {"--version", "-d", "-h"}  # with a value they mean something else, as in `psql -h host -d shop`
_MEMBER_NAME = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_PR_SET_PDEATHSIG = 1


def main() -> int:
    gc.disable()  # what the imports create lives to the end
    command = sys.argv[1:]
    if command[:1] in (["--help"], ["-h"]):
        print(USAGE)
        return 0
    if not command or command[0].startswith("-"):
        return _error("Name the tap first: with-receipts TAP [its arguments].", 2)
    if os.name != "posix":
        return _error("with-receipts does not run on Windows. Run the pipeline under WSL.", 1)
    try:
        if not is_sync(command):
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the tap would inherit that
            os.execvp(command[0], command)
        with ExitStack() as files:
            code = _run(command, files)
        os._exit(code)  # all output is flushed, and Python's own shutdown would add to a small tap's time
    except OSError as error:
        if error.filename not in (None, command[0]):
            return _error(f"Cannot use {error.filename}: {error.strerror}. Check the path.", 1)
        return _error(f"Cannot run {command[0]}: {error.strerror}. Give the path of the tap's executable.", 127)


def _run(command: list[str], files: ExitStack) -> int:
    state, own_state = "{}", "{}"
    if option := find_option(command, "--state", "-s"):
        index, path = option
        with open(path, "rb") as file:
            saved = file.read()
        try:
            given = saved.decode(json.detect_encoding(saved), "surrogateescape").replace("\r", "")
            state, own_state = split_state(given)
        except (ValueError, RecursionError):
            return _error(f"The state in {path} is not JSON. Pass the last line that the target printed.", 1)
        if state.encode(errors="surrogateescape") != saved or not os.path.isfile(path):  # a pipe is read only once
            command[index] = command[index].removesuffix(path) + _temporary_file(state, files)

    signals, taps = list[int](), list[Popen[bytes]]()

    def pass_on(signum: int, _frame: object = None) -> None:
        signals.append(signum)
        for tap in taps:
            tap.send_signal(signum)

    for signum in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(signum) is not signal.SIG_IGN:  # as under nohup
            signal.signal(signum, pass_on)
    taps.append(Popen(command, stdout=PIPE, stderr=PIPE, close_fds=False, preexec_fn=_end_with_parent))
    for pipe in filter(None, (taps[0].stdout, taps[0].stderr)):
        files.enter_context(pipe)
    if signals:
        pass_on(signals[0])

    if kit := find_spec("lakehouse_kit"):  # this skips its `__init__`, which imports all that a tap's author needs
        sys.modules.setdefault(kit.name, module_from_spec(kit))
    from lakehouse_kit.with_receipts.run import run

    gc.freeze()
    gc.enable()
    catalog = find_option(command, "--catalog") or find_option(command, "--properties", "-p")
    return run(taps[0], command, catalog[1] if catalog else None, state, own_state, signals)


def is_sync(command: list[str]) -> bool:
    return not any(
        word.partition("=")[0] in _NO_SYNC_OPTIONS or (word in _NO_SYNC_FLAGS and next_word.startswith("-"))
        for word, next_word in zip(command, [*command[1:], "-"], strict=True)
    )


def find_option(command: list[str], long: str, short: str = "") -> tuple[int, str] | None:
    """Return an option's last value, with the index of the word that it ends. argparse also takes abbreviations."""
    found = None
    for index, (word, next_word) in enumerate(zip(command, [*command[1:], "-"], strict=True)):
        name, equals, value = word.partition("=")
        is_long = len(name) > 4 and long.startswith(name)
        if short and word.startswith(short) and name != short:
            name, equals, value = short, short, word[2:]
        place = (index, value) if equals else None if next_word.startswith("-") else (index + 1, next_word)
        # A short option may belong to a program that starts the tap, as in `uv run -p 3.12 tap-csv`.
        if place and (is_long or (name == short != "" and os.path.exists(place[1]))):
            found = place
    return found


def split_state(text: str) -> tuple[str, str]:
    """Return the tap's part of a saved state and the wrapper's. Both stay JSON text, so numbers keep their digits."""
    members = _members(text) if isinstance(json.loads(text.strip() or "{}"), dict) else {}
    if _STATE_KEY not in members:
        return text, "{}"
    own = members.pop(_STATE_KEY)
    as_object = "{" + ", ".join(f"{json.dumps(name)}: {value}" for name, value in members.items()) + "}"
    return _members(own).get("tap_state", as_object), own


def _members(text: str) -> dict[str, str]:
    members, end, decoder = {}, 0, json.JSONDecoder()
    while name := _MEMBER_NAME.match(text, end):
        _, end = decoder.raw_decode(text, name.end())
        members[json.loads(name[1])] = text[name.end() : end]
    return members


def _temporary_file(text: str, files: ExitStack) -> str:
    path = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"with-receipts-{os.urandom(12).hex()}.json")
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        files.callback(os.unlink, path)
        file.write(text.encode(errors="surrogateescape"))
    return path


def _end_with_parent() -> None:
    """Have the kernel kill the tap if the wrapper is killed. Elsewhere the tap ends at its next write."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _error(message: str, code: int) -> int:
    print(f"with-receipts | ERROR | {message}", file=sys.stderr)
    return code
