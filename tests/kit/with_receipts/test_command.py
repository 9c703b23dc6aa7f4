"""The `with-receipts` executable, around small taps that misbehave."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.kit.with_receipts.wrapping import entry, receipts
from tests.support.programs import BIN, PIPES, finish, json_file, run, wait_for
from tests.support.singer import as_bytes, extract, record, records, schema, state

WRAPPER = BIN / "with-receipts"
ROWS = [schema(keys=["id"]), records([1, 2])]


@pytest.fixture
def script(tmp_path):
    """Returns the wrapped command of a shell tap that prints the messages, and then runs `then`."""

    def make(*messages, then="", name="tap-shell"):
        (tmp_path / "output").write_bytes(as_bytes(messages))
        (tmp_path / name).write_text(f"#!/bin/sh\ncat '{tmp_path}/output'\n{then}\n")
        (tmp_path / name).chmod(0o755)
        return [WRAPPER, tmp_path / name]

    return make


@pytest.mark.parametrize("option", ["--discover", "--about", "--help", "--version", "--test=schema"])
def test_a_run_that_is_no_sync_goes_straight_to_the_tap(script, option):
    result = run([*script("text", then='echo "$@"; exit 3'), option, "--state", "none"])
    assert (result.code, result.out.decode()) == (3, f"text\n{option} --state none\n")


def test_a_run_prints_no_warning_under_meltanos_settings(script):
    assert run(script(ROWS), env={"PYTHONWARNINGS": "once"}).ok().log == ""


def test_bad_arguments_get_one_line(script, tmp_path):
    (bad := tmp_path / "bad.json").write_text("{")
    assert b"with-receipts TAP" in run([WRAPPER, "--help"]).ok().out
    run([WRAPPER]).failed("Name the tap first")
    run([WRAPPER, "tap-absent", "--config", "c"]).failed("Cannot run tap-absent", "Give the path")
    run([*script(ROWS), "--state", tmp_path / "absent"]).failed("absent", "No such file")
    run([*script(ROWS), "--state", bad]).failed("bad.json is not JSON")
    assert run([*script(ROWS), "--catalog", bad]).failed("cannot be read as a Singer catalog").out == b""


@pytest.mark.parametrize(
    ("last", "then", "code", "cause"),
    [
        (b"", "echo its own log >&2; exit 3", 3, "exit code 3"),
        (b"", "kill -9 $$", 137, "killed by signal 9"),
        (b'{"type": "RECORD", "str', "exit 3", 3, "exit code 3"),
        (b'{"type": "RECORD", "str', "", 1, "middle of a message"),
        (b"password=hunter2\n", "exec sleep 600", 1, "not a Singer message"),
        (b"", "head -c 70000000 /dev/zero; exec sleep 600", 1, "longer than 64 MiB"),
    ],
)
def test_a_tap_that_fails_closes_its_extracts_as_failed(script, last, then, code, cause):
    result = run(script(ROWS, last, then=then)).failed(cause)
    receipt = receipts(result)["items"]
    assert (result.code, receipt["status"], receipt["rows"]) == (code, "failed", 2) and cause in receipt["error"]
    assert ("its own log" in result.log) == ("its own log" in then) and "hunter2" not in result.log


def test_a_tap_that_fails_after_only_a_state_sends_nothing(script):
    assert run(script(state({}), then="exit 1")).failed("exit code 1").out == b""


def started(command, **options):
    """The wrapper, once its tap has sent a row."""
    process = subprocess.Popen(command, **PIPES, bufsize=0, **options)
    while b"RECORD" not in process.stdout.readline():
        pass
    return process


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_tap_and_fails_the_run_though_the_tap_exits_with_0(send, signum):
    tap = f"""
import os, signal
signal.signal({signum}, lambda *_: os._exit(0))
os.write(1, {as_bytes([schema(), records([1])])})
while True: signal.pause()"""
    process = started([WRAPPER, sys.executable, "-c", tap], start_new_session=True)
    send(process.pid, signum)
    result = finish(process).failed(f"stopped by {signum.name}")
    assert (result.code, receipts(result)["items"]["status"]) == (128 + signum, "failed")
    assert receipts(result)["items"]["error_kind"] == "interrupted"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the tap ends at its next write")
def test_the_tap_does_not_outlive_a_killed_wrapper(script):
    process = started(script(ROWS, then="exec sleep 600"))
    (tap,) = psutil.Process(process.pid).children()
    process.kill()
    process.wait()

    def has_ended():
        try:
            return tap.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended, "the tap to end")


def test_a_closed_target_stops_the_tap(script):
    process = started(script(ROWS, then=f"exec yes '{json.dumps(record({'id': 3}))}'"))
    process.stdout.close()
    log = process.stderr.read().decode()
    assert process.wait() == 1 and log.count("\n") == 1 and "The target stopped reading" in log


def test_a_tap_with_receipts_of_its_own_passes_unchanged(script):
    messages = [extract(records([1])), b"half a li"]
    result = run(script(*messages, then="exit 4"))
    assert (result.code, result.out, result.log) == (4, as_bytes(messages), "")


def test_the_tap_gets_its_own_state_in_a_private_file_that_is_then_removed(script, tmp_path):
    saved = run(script(ROWS, state({"day": 1}))).ok().state
    then = 'ls -l "${1#*=}" >&2; cat "${1#*=}" >&2'
    (temporary := tmp_path / "tmp").mkdir()
    log = run([*script(then=then), f"--state={json_file(tmp_path, saved)}"], env={"TMPDIR": str(temporary)}).ok().log
    assert log.startswith("-rw-------") and log.endswith('\n{"day": 1}') and str(temporary) in log
    assert not list(temporary.iterdir())


def test_a_state_that_windows_saved_reaches_the_tap_as_utf_8(script, tmp_path):
    (saved := tmp_path / "state.json").write_bytes('{"day":\r\n"März"}\r\n'.encode("utf-16"))
    result = run([*script(ROWS, then='cat "$2" >&2'), "--state", saved]).ok()
    assert json.loads(result.log) == {"day": result.state["day"]} == {"day": "März"}


def test_the_target_follows_the_wrappers_receipts(script, lakehouse, tmp_path):
    def load(*messages, then="", name="tap-shell"):
        catalog = {"streams": [entry("items"), entry("events", "INCREMENTAL")]}
        return lakehouse.load(run([*script(*messages, then=then, name=name), "-p", json_file(tmp_path, catalog)]).out)

    def events(number):
        return [schema("events", ["id"]), records([number], "events"), state({"bookmarks": {"events": number}})]

    load(ROWS, records([1])).ok()  # a key that comes twice is stored once, as on a bare pipe
    # The crash keeps the events up to their checkpoint. The STATE from inside the snapshot is not passed on.
    midway = state({"bookmarks": {"events": 1, "items": {"xmin": 9}}})
    crashed = load(events(1), schema(), records([9]), midway, records([2], "events"), then="exit 1").failed("code 1")
    assert (lakehouse.ids(), lakehouse.ids("events")) == ([1, 2], [1])
    assert [json.loads(line)["bookmarks"] for line in crashed.out.splitlines()] == [{"events": 1}]
    # A bookmark that comes after the rows turns the snapshot into an upsert, which then checks the rows' keys.
    bookmark = state({"bookmarks": {"items": "a.csv"}})
    load(schema(keys=["id"]), records([2, 3]), bookmark).ok()
    assert (lakehouse.ids(), lakehouse.last_audit("load_method", "proof")) == ([1, 2, 3], ("upsert", "exit_code"))
    load(schema(keys=["code"], code={"type": ["string", "null"]}), records([4]), bookmark).failed("'code' is a key")
    load(ROWS, name="tap-other").failed("allow_new_source")
    assert lakehouse.ids() == [1, 2, 3]
