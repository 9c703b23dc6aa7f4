"""Which tables resume from the change log, and how far the slot is confirmed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit import ConnectorError
from tap_inventory_postgres.catalog.identity import Server
from tap_inventory_postgres.change_log.resume import decide
from tap_inventory_postgres.change_log.slot import format_lsn, parse_lsn
from tap_inventory_postgres.state import TableState

SERVER, OTHER = Server([["system", 1, "shop"]]), Server([["other", 1, "shop"]])
TABLES = st.sets(st.sampled_from("abc"))
# A run's tables, those of them that have changed shape, those that fail, and whether the target stores its state.
RUNS = st.lists(st.tuples(TABLES, TABLES, TABLES, st.booleans()), min_size=3)


def state(position, shape="same", server=SERVER):
    return TableState(lsn=format_lsn(position), shape=shape, server=server.digests)


@given(RUNS)
def test_no_table_resumes_over_discarded_log_and_the_slot_never_passes_the_stored_state(runs):
    states, shapes, confirmed, end = {}, dict.fromkeys("abc", 0), 1, 1
    for selected, altered, failing, is_stored in runs:
        end += 2**31
        shapes |= {name: shapes[name] + 1 for name in altered}
        now = {name: str(shapes[name]) for name in sorted(selected)}
        stored = {name: parse_lsn(one.lsn) for name, one in states.items()}
        resumption = decide(states, now, SERVER, "slot", (confirmed, end))
        intact = [name for name in now if stored.get(name, 0) >= confirmed and states[name].shape == now[name]]
        assert resumption.positions == {name: stored[name] for name in intact}

        reading = resumption.positions.keys() - failing
        position = resumption.position_to_confirm(reading)
        assert position in {0, *stored.values()}
        assert not reading or position == min(stored[name] for name in reading)
        assert reading or all(position >= stored.get(name, 0) for name in selected)
        confirmed = max(confirmed, position)
        states |= {name: state(end, now[name]) for name in selected - failing if is_stored}


@pytest.mark.parametrize(
    ("saved", "log", "words"),
    [
        (state(5), None, "is gone"),
        (state(5), (6, 9), "the state is an old one"),
        (state(10), (6, 9), "another pipeline shares it"),
        (state(7, server=OTHER), (6, 9), "the log of another server"),
        (TableState(lsn=7), (6, 9), "not this tap's"),
    ],
)
def test_state_that_the_slot_cannot_continue_is_refused(saved, log, words):
    with pytest.raises(ConnectorError, match=words) as caught:
        decide({"items": saved}, {"items": "same"}, SERVER, "slot", log)
    assert "--full-refresh" in caught.value.remedy


def test_table_from_another_server_is_copied_anew_beside_ours():
    states = {"ours": state(7), "theirs": state(8, server=OTHER)}
    resumption = decide(states, dict.fromkeys(states, "same"), SERVER, "slot", (6, 9))
    assert (resumption.positions, resumption.position_to_confirm([])) == ({"ours": 7}, 7)
