"""Whole runs in process, on seeded random input, against a model of what may be committed and printed.

The tables are lists, and the clock moves only when the input pauses. Background commits end at random moments and in
any order. The rules are checked at every commit and every printed STATE, so they also hold wherever a kill could stop
the run.
"""

import json
import random
from collections import Counter, defaultdict
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import pytest

from lakehouse_kit.errors import ReportedError
from target_lakehouse_delta import background_commits, coordinator, run
from target_lakehouse_delta.commit.policy import Phase
from target_lakehouse_delta.delta.destination import TableDestination
from target_lakehouse_delta.delta.metadata import Outcome
from target_lakehouse_delta.settings import StreamSettings, TargetSettings
from target_lakehouse_delta.sink import context
from tests.support.singer import activate, as_bytes, receipt, records, schema, state

PAUSE = b""
SEEDS = range(250)


class LateFuture(Future):
    """Stands in for a thread. Its call runs when the result is needed, or by chance when somebody looks."""

    def __init__(self, chance, call):
        super().__init__()
        self.chance, self.call = chance, call

    def done(self):
        if self.chance.random() < 0.1:
            self.result()
        return super().done()

    def result(self):
        if not super().done():
            self.set_result(self.call())
        return super().result()


class Model:
    """A tap's output, what it entitles the target to do, and what the target did."""

    stopped_by = None

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.chunks, self.read, self.now = [], 0, 0
        self.sent = {}  # the stream of each row
        self.counted_at = {}  # by row: the chunk from which on it may be committed
        self.owed = set()  # the rows that the tap's next STATE builds on
        self.states = []  # the rows that each STATE builds on
        self.complete = set()  # the rows that must be committed if nothing fails
        self.is_faulty = False
        self.committed, self.printed = set(), []
        self.tables, self.versions = defaultdict(list), {}
        self.violations = []  # an assertion inside the run would only fail a stream

    def send(self, *messages):
        self.chunks += [as_bytes(messages), *[PAUSE] * (self.random.random() < 0.3)]

    def send_rows(self, stream, version=None):
        ids = range(len(self.sent), len(self.sent) + self.random.randint(1, 3))
        self.sent |= dict.fromkeys(ids, stream)
        self.owed |= set(ids)
        self.send(records(ids, stream, version, part="0"))
        return ids

    def send_state(self, **value):
        self.states.append(set(self.owed))
        self.send(state(value | {"number": len(self.states) - 1}))

    def count(self, rows):
        self.counted_at = dict.fromkeys(rows, len(self.chunks)) | self.counted_at

    def __iter__(self):
        for number, chunk in enumerate(self.chunks):
            self.read, self.now = number, self.now + 10 * (chunk == PAUSE)
            yield chunk

    def commit(self, stream, request):
        if self.random.random() < self.failure_rate:
            self.is_faulty = True
            raise OSError("the store is down")
        rows = [row for block in request.blocks for row in block.load()["id"].to_pylist()]
        for row in rows:
            if row in self.committed or self.sent[row] != stream or self.counted_at.get(row, 1e9) > self.read:
                self.violations.append(f"committed row {row}")
        self.committed |= set(rows)
        self.tables[stream] = rows if request.method == "overwrite" else self.tables[stream] + rows
        self.versions[stream] = self.versions.get(stream) if request.version is None else request.version
        return Outcome(inserted=len(rows))

    def print(self, line):
        self.printed.append(json.loads(line)["number"])
        if missing := self.states[self.printed[-1]] - self.committed:
            self.violations.append(f"printed STATE {self.printed[-1]} before rows {missing}")

    def crash(self):
        """End the input anywhere, perhaps inside a line."""
        self.is_faulty = True
        self.chunks[self.random.randrange(len(self.chunks)) :] = [b'{"type":"REC'] * self.random.randint(0, 1)

    def run(self, monkeypatch, folder, **settings):
        model, made = self, []

        class ListTable(TableDestination):
            def __init__(self, _store, path, _spool):
                self.name = path.rpartition("/")[2]

            def open_extract(self, stamp):
                pass

            def prepare(self, request):
                return None, lambda: model.commit(self.name, request)

            def active_version(self):
                return model.versions.get(self.name), bool(model.tables[self.name])

            def check_overwrite(self, request):
                pass

        monkeypatch.setattr(context, "TableDestination", ListTable)
        monkeypatch.setattr(context, "RunAuditor", lambda *_: mock.NonCallableMock())
        monkeypatch.setattr(background_commits, "in_background", lambda call: LateFuture(self.random, call))
        monkeypatch.setattr(background_commits, "wait", lambda futures, **_: self.random.choice(futures).result())
        monkeypatch.setattr(background_commits, "MAX_COMMITS", self.random.choice([1, 16, 16]))
        monkeypatch.setattr(coordinator, "write_lines", self.print)
        monkeypatch.setattr(run, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(run, "Coordinator", lambda one: made.append(coordinator.Coordinator(one)) or made[0])
        self.failure_rate = self.random.choice([0, 0, 0.25])
        batch_size_rows = self.random.choice([None, 1, 4])
        opened = context.RunContext(TargetSettings(uri=str(folder), batch_size_rows=batch_size_rows, **settings))
        try:
            run.run(opened, self)
            self.succeeded = True
        except ReportedError:
            self.succeeded = False
        self.check({name: stream.policy for name, stream in made[0].streams.items()}, opened.audit_rows())

    def check(self, policies, audit_rows):
        assert not self.violations
        assert self.printed == sorted(set(self.printed))
        arrived = Counter(
            message["stream"]
            for chunk in self.chunks[: self.read + 1]
            for message in map(json.loads, chunk.split(b"\n")[:-1])
            if message["type"] == "RECORD"
        )
        durable = Counter(self.sent[row] for row in self.committed)
        for name, policy in policies.items():
            counts = policy.counts
            assert (counts.received, counts.durable, counts.checkpointed) == (arrived[name], durable[name], 0)
            assert counts.discarded == arrived[name] - durable[name]
            assert not policy.is_open
        assert {row.stream: (row.rows_transferred, row.execution_status) for row in audit_rows} == {
            name: (durable[name], "Succeeded" if policy.phase is Phase.SUCCEEDED else "Failed")
            for name, policy in policies.items()
        }
        if not self.is_faulty:
            assert self.succeeded
            assert self.complete <= self.committed
            assert self.printed[-1:] == [len(self.states) - 1]


def with_receipts(model):
    """Streams that send extracts in turn. As in our taps, each STATE repeats the latest receipt of every stream."""
    choose, bookmarks, extracts = model.random.choice, {}, {}
    modes = {name: choose(["snapshot", "changes", "log"]) for name in "abc"[: choose([1, 2, 3])]}
    replication_key = choose(["id", None])

    def set_receipt(name, status, rows):
        extract = extracts[name]
        extract.status = status
        message = receipt(status, rows, modes[name], name, extract.id, replication_key=replication_key)
        bookmarks.update(message["value"]["bookmarks"])

    def send_state():
        for name, extract in extracts.items():
            may_commit = extract.status == "complete" or (extract.status == "running" and modes[name] != "snapshot")
            if may_commit and bookmarks[name]["extract"]["rows"] == len(extract.rows):
                model.count(extract.rows)
        model.send_state(bookmarks=bookmarks)

    def open_extract(name):
        if name in extracts and extracts[name].status == "failed":  # the new extract reads its rows again
            model.owed -= set(extracts[name].rows) - model.counted_at.keys()
        extracts[name] = SimpleNamespace(id=f"extract {len(model.chunks)}", rows=[])
        set_receipt(name, "running", 0)

    def close(name, status="complete", error=0):
        rows = extracts[name].rows
        set_receipt(name, status, len(rows) + error)
        model.complete |= set(rows)
        if status == "failed" and modes[name] == "snapshot":  # it moves no bookmark
            model.owed -= set(rows)
        send_state()

    for name in modes:
        open_extract(name)
    send_state()
    model.send([schema(name, choose([["id"], []])) for name in modes])
    faults = choose([[], ["give up", "miscount", "late rows", "open twice"]])
    for _ in range(choose([3, 10, 25])):
        name, step = choose(list(modes)), choose(["rows"] * 6 + ["checkpoint"] * 4 + ["close", "wrong count", *faults])
        rows, is_open = extracts[name].rows, extracts[name].status == "running"
        model.is_faulty |= step in faults
        if step == "late rows" and not is_open:
            late = model.send_rows(name)
            rows += late if extracts[name].status == "failed" else []
        elif step == "open twice" or not is_open:
            open_extract(name)
            send_state()
        elif step == "rows":
            rows += model.send_rows(name)
        elif step in ("checkpoint", "wrong count"):
            set_receipt(name, "running", len(rows) + 1000 * (step == "wrong count"))
            send_state()
        elif step != "late rows":
            close(name, "failed" if step == "give up" else "complete", error=step == "miscount")
    for name in modes:
        if extracts[name].status == "running":
            close(name)


def test_with_receipts(monkeypatch, tmp_path):
    outcomes = Counter()
    for seed in SEEDS:
        with_receipts(model := Model(seed))
        if model.random.random() < 0.3:
            model.crash()
        print("seed", seed)
        model.run(monkeypatch, tmp_path)
        outcomes[model.succeeded, bool(model.printed)] += 1
    assert min(outcomes[True, True], outcomes[False, True], outcomes[False, False]) > 20


@pytest.mark.parametrize("crashes", [False, True])
def test_plain_singer(monkeypatch, tmp_path, crashes):
    """`appended` commits at each STATE, `overwritten` at the end, and `versioned` when its version closes."""
    for seed in SEEDS[:100]:
        model = Model(seed)
        names = model.random.sample(["appended", "overwritten", "versioned"], model.random.randint(1, 3))
        model.tables["versioned"], model.versions["versioned"], new = [-1], 1, []
        model.send([schema(name) for name in names])
        if "versioned" in names:
            model.send(activate(2, "versioned"))
            new += model.send_rows("versioned", 2)
        for name in model.random.choices([*names, "STATE"], k=12):
            if name == "STATE":
                model.send_state()
            elif name == "versioned" and model.random.random() < 0.2:  # the closing message drops these
                model.owed -= set(model.send_rows(name, 1))
            elif name == "versioned":
                new += model.send_rows(name, 2)
            else:
                model.counted_at |= dict.fromkeys(model.send_rows(name), 0)
        if "versioned" in names:
            model.count(new)
            model.send(activate(2, "versioned"))
        model.send_state()
        model.complete = model.owed
        if crashes:
            model.crash()
        print("seed", seed)
        model.run(monkeypatch, tmp_path, streams={"overwritten": StreamSettings(load_method="overwrite")})
        assert model.tables["versioned"] in ([-1], new)
