import sys
import threading
from concurrent.futures import CancelledError

import pytest

from lakehouse_kit import ThreadPool, current_task, in_background
from tests.support.programs import run


def test_result_and_error_reach_the_caller():
    for submit in (in_background, ThreadPool(1).submit):
        assert isinstance(submit(lambda: 1 / 0).exception(60), ZeroDivisionError)
        assert submit(lambda: 7).result(60) == 7


def test_call_that_hangs_does_not_delay_the_exit():
    script = (
        "import threading, lakehouse_kit as kit; never = threading.Event()\n"
        "print(kit.in_background(never.wait).done(), kit.ThreadPool(1).submit(never.wait).done())"
    )
    assert run([sys.executable, "-c", script]).ok().out == b"False False\n"


def test_paused_task_lets_later_ones_run_and_goes_on_when_it_is_needed():
    pool, order = ThreadPool(1), []
    paused = pool.submit(lambda: (current_task.get().wait_for_turn(), order.append("paused")))
    pool.submit(lambda: order.append("later")).result(60)
    paused.result(60)
    assert order == ["later", "paused"]


def test_cancelled_task_ends_at_its_pause():
    started = threading.Event()
    task = ThreadPool(1).submit(lambda: (started.set(), current_task.get().wait_for_turn()))
    assert started.wait(60)
    task.cancel()
    with pytest.raises(CancelledError):
        task.result(60)
