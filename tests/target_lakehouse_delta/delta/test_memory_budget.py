import random
import threading
from concurrent.futures import ThreadPoolExecutor

from target_lakehouse_delta.delta.memory_budget import MemoryBudget


def test_small_writes_run_together():
    budget, barrier = MemoryBudget(100), threading.Barrier(4, timeout=60)

    def write(size):
        with budget.reserve(size):
            return barrier.wait()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(write, [25] * 4)) == [0, 1, 2, 3]


def test_writes_stay_within_the_budget_or_run_alone():
    budget, running = MemoryBudget(100), []

    def write(size):
        with budget.reserve(size), ThreadPoolExecutor(1) as other:  # waiting for a thread lets other writes run
            running.append(size)
            seen = other.submit(running.copy).result()
            running.remove(size)
        return len(seen) == 1 or sum(seen) <= 100

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(write, random.Random(1).choices([1, 10, 60, 100, 5000], k=300)))
