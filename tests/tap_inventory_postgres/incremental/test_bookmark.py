"""How far the bookmark may move, against a model of transactions that commit out of order."""

from hypothesis import given
from hypothesis import strategies as st

from tap_inventory_postgres.incremental.bookmark import PREPARED, advance, still_open

STEPS = st.lists(
    st.tuples(st.sampled_from(["begin", "begin", "prepare", "commit", "commit", "run"]), st.integers(0, 3))
)


class Source:
    """Each transaction takes the next number when it begins, and its row shows when it commits."""

    def __init__(self):
        self.open, self.rows, self.last = {}, set(), 0
        self.landed, self.bookmark, self.pending = set(), None, None

    def step(self, action, choice):
        if action == "begin":
            self.last += 1
            self.open[f"t{self.last}"] = self.last
        elif self.open:
            value = self.open.pop(list(self.open)[choice % len(self.open)])
            self.open.update({f"{PREPARED}{value}": value}) if action == "prepare" else self.rows.add(value)

    def run(self, while_waiting=()):
        start = self.bookmark or 0
        highest, earlier = max((row for row in self.rows if row >= start), default=None), list(self.open)
        for step in while_waiting:
            self.step(*step)
        blocking = still_open(earlier, self.open)
        self.bookmark, self.pending = advance(self.bookmark, self.pending, highest, blocking, self.open)
        self.landed |= {row for row in self.rows if row >= start}
        assert (self.bookmark or 0) >= start
        assert all(value > (self.bookmark or 0) for value in self.open.values())


@given(STEPS, st.data())
def test_bookmark_never_passes_an_open_transaction_and_catches_up(steps, data):
    source = Source()
    for action, choice in steps * 3:
        if action == "run":
            source.run([step for step in data.draw(STEPS)[:3] if step[0] != "run"])
        else:
            source.step(action, choice)
    while source.open:
        source.step("commit", 0)
    source.run()
    assert (source.landed, source.bookmark, source.pending) == (source.rows, max(source.rows, default=None), None)


@given(st.integers(1, 4))
def test_transactions_that_always_overlap_delay_the_bookmark_but_do_not_stall_it(overlap):
    source = Source()
    for _ in range(overlap):
        source.step("begin", 0)
    for _ in range(30):
        source.step("begin", 0)
        source.step("commit", 0)
        source.run()
    assert source.bookmark > max(source.rows) - 2 * overlap
