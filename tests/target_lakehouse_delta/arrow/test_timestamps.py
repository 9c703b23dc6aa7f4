import pyarrow as pa

from target_lakehouse_delta.arrow import timestamps


def test_epoch_time_in_text_is_not_taken_for_a_date():
    text = pa.array(["20240131", "20240131T0102", "1704111230123", "1704111230.5"])
    assert timestamps.parse(text, timestamps.TIMESTAMP)[1] == [2, 3]
