"""Passes a running tap's output on, and closes its extracts by its exit code."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from lakehouse_kit.config.meltano import extractor_name
from lakehouse_kit.errors import ConnectorError, ErrorKind, classified_as, describe
from lakehouse_kit.protocol.frequent_states import thin_states
from lakehouse_kit.protocol.lines import whole_lines, widen_pipe
from lakehouse_kit.protocol.messages import TargetGoneError, write_lines
from lakehouse_kit.protocol.receipts import digest
from lakehouse_kit.runtime.signals import GRACE_SECONDS, Interrupted
from lakehouse_kit.with_receipts.catalog import Catalog, parse_catalog
from lakehouse_kit.with_receipts.extracts import Extracts, WrapperState
from lakehouse_kit.with_receipts.messages import NotSingerError, split_messages
from lakehouse_kit.with_receipts.tap_log import TapLog
from lakehouse_kit.with_receipts.tap_state import show_same_streams

_SMALL_READ_BYTES = 16 << 10
_PAUSE_SECONDS = 0.004
_LOG_SECONDS = 2  # a process that the tap has left behind may hold its log open for ever

Tap = subprocess.Popen[bytes]


def run(tap: Tap, command: list[str], catalog: str | None, state: str, own_state: str, signals: list[int]) -> int:
    """Return the exit code. `signals` fills with those that are passed on to the tap while this runs."""
    assert tap.stderr
    extracts, log = None, TapLog(tap.stderr)
    log.start()
    try:
        extracts = Extracts(_read_catalog(catalog), state, _read_own_state(own_state), _source_ids(command))
        is_cut_off = _relay(tap, extracts)
        code = tap.wait()
        log.join(_LOG_SECONDS)
        if extracts.has_own_receipts:
            return _shell_code(code)
        _check_exit(code, signals, is_cut_off=is_cut_off, last_sync_failed=log.last_sync_failed)
        write_lines(extracts.complete())
        return 0
    except ConnectorError as error:
        code = 128 + signals[0] if signals else _shell_code(tap.poll() or 1)
        print(f"with-receipts | ERROR | {describe(error)}", file=sys.stderr)
        if extracts:
            with suppress(TargetGoneError):
                write_lines(extracts.fail(error))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would report a closed pipe again as it exits
        _stop(tap)
        log.join(_LOG_SECONDS)
        return code


def _relay(tap: Tap, extracts: Extracts) -> bool:
    """Copy the output until it ends. Return whether it ends in the middle of a message."""
    assert tap.stdout
    descriptor, was_small = tap.stdout.fileno(), False
    widen_pipe(descriptor)

    def read(size: int) -> bytes:
        nonlocal was_small
        if was_small:  # most taps flush every line, and waking for each one would cost more than all the rest
            time.sleep(_PAUSE_SECONDS)
        piece = os.read(descriptor, size)
        was_small = len(piece) < _SMALL_READ_BYTES
        return piece

    for chunk in whole_lines(read):
        if extracts.has_own_receipts:
            write_lines(chunk)
            continue
        output: list[bytes] = []
        try:
            thinned = thin_states(chunk, show_same_streams)
            for lines in split_messages(thinned.head + thinned.body + thinned.tail if thinned else chunk):
                output += extracts.take(lines)
        except NotSingerError:
            if chunk.endswith(b"\n"):
                raise
            return True
        finally:
            write_lines(b"".join(output))
    return False


def _check_exit(code: int, signals: list[int], *, is_cut_off: bool, last_sync_failed: bool) -> None:
    if signals:  # singer-sdk's taps exit with 0 on a signal
        raise Interrupted(signals[0]).as_error()
    if code < 0:
        cause = f"The tap was killed by signal {-code} ({signal.strsignal(-code)})."
        raise ConnectorError(cause, "Run it again.", kind=ErrorKind.INTERRUPTED)
    if code:
        raise ConnectorError(f"The tap failed with exit code {code}.", "See its log.")
    if last_sync_failed:
        cause = "The tap exited with 0, but reported that its last stream did not finish."
        raise ConnectorError(cause, "See its log.", kind=ErrorKind.INCOMPLETE)
    if is_cut_off:
        raise ConnectorError(
            "The tap's output ends in the middle of a message.", "See its log.", kind=ErrorKind.INCOMPLETE
        )


def _shell_code(code: int) -> int:
    return 128 - code if code < 0 else code


def _stop(tap: Tap) -> None:
    assert tap.stdout
    tap.stdout.close()
    tap.terminate()
    with suppress(subprocess.TimeoutExpired):
        tap.wait(GRACE_SECONDS)
    tap.kill()


@classified_as(ErrorKind.CONFIGURATION)
def _read_catalog(path: str | None) -> Catalog:
    if path is None:
        return {}
    remedy = "Pass a file with the output of the tap's --discover."
    if not Path(path).is_file():  # a pipe can be read only once, and the tap needs it
        raise ConnectorError(f"The catalog {path} is not a file.", remedy)
    try:
        return parse_catalog(json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, RecursionError, TypeError, AttributeError):
        raise ConnectorError(f"{path} cannot be read as a Singer catalog.", remedy) from None


@classified_as(ErrorKind.CONFIGURATION)
def _read_own_state(text: str) -> WrapperState:
    try:
        return msgspec.json.decode(text, type=WrapperState)
    except ValueError as error:
        cause = f"The state's with_receipts entry cannot be read ({error})."
        raise ConnectorError(cause, "Remove that entry from the state.") from None


def _source_ids(command: list[str]) -> list[str]:
    """Identify the source by a name alone, which outlasts an upgrade, a move and a change of settings."""
    if extractor := extractor_name():
        return [digest(extractor)]
    for word in command:
        if word.startswith("--"):
            break
        if name := re.match(r"tap[-_][a-z][a-z0-9]*([-_][a-z][a-z0-9]*)*", Path(word).name):
            return [digest(name[0].replace("_", "-"))]
    return []
