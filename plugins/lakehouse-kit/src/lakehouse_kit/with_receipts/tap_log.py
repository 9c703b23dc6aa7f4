"""Passes the tap's log on, and watches its Singer metrics for a stream that did not finish."""

import os
import re
import threading
from contextlib import suppress
from typing import IO

# A plain log has this after `METRIC:`, and a structured one under `metric_info`.
_SYNC_STATUS = re.compile(rb'"metric": ?"sync_duration".*?"status": ?"(\w+)"')
_MAX_LINE_BYTES = 1 << 16


class TapLog(threading.Thread):
    """A singer-sdk tap exits with 0 on a signal, but its last `sync_duration` metric then has the status `failed`.

    That is the only trace of a signal that was sent to the tap and not to the wrapper.
    """

    def __init__(self, log: IO[bytes]) -> None:
        super().__init__(daemon=True)
        self._descriptor = log.fileno()
        self.last_sync_failed = False

    def run(self) -> None:
        line_start = b""
        while piece := os.read(self._descriptor, _MAX_LINE_BYTES):
            text = line_start + piece
            if statuses := _SYNC_STATUS.findall(text):
                self.last_sync_failed = statuses[-1] == b"failed"
            line_start = text.rpartition(b"\n")[2][-_MAX_LINE_BYTES:]
            with suppress(OSError):  # the tap must not block because nobody reads the log
                while piece:
                    piece = piece[os.write(2, piece) :]
