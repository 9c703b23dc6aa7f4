from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit import EPOCH, ConnectorError
from tap_eventhub.events import HubProperties, PartitionRange
from tap_eventhub.hub.positions import HubState, Positions


@given(st.integers(-1, 6), st.integers(0, 6), st.integers(0, 3), st.booleans())
def test_bookmark_is_refused_just_when_the_next_event_is_gone_or_it_is_past_the_end(read, first, held, accept):
    extent = PartitionRange(first, first + held - 1, EPOCH)
    saved = HubState(hub_created_at="then", partition_ids=["0"], positions={"0": read})
    positions = Positions(saved, "latest", accept_gaps=accept, compacted=False)
    is_sound = read == extent.last or read + 1 in range(extent.first, extent.last + 1)
    try:
        positions.align(HubProperties("then", ["0"], {"0": extent}))
    except ConnectorError:
        assert not is_sound and not accept
        assert positions.last_read["0"] == read
    else:
        assert is_sound or accept
        assert positions.last_read["0"] == (read if is_sound else first - 1)
        assert len(positions.gaps) == (not is_sound)


def test_partition_that_joins_the_share_obeys_start_but_a_new_one_is_read_whole():
    saved = HubState(hub_created_at="then", partition_ids=["0", "1"], positions={"0": 4})
    positions = Positions(saved, "latest", accept_gaps=False, compacted=False)
    positions.align(
        HubProperties("then", ["0", "1", "2"], {"0": PartitionRange(0, 9, EPOCH)})
    )  # before the share has grown
    positions.align(HubProperties("then", ["0", "1", "2"], dict.fromkeys("012", PartitionRange(0, 9, EPOCH))))
    assert positions.last_read == {"0": 4, "1": 9, "2": -1}
    assert positions.starts == {"1": 10}  # so the target can tell if another run stopped short of it
