import json

from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit.protocol.lines import whole_lines
from target_lakehouse_delta.singer.messages import MessageReader, RecordBlock


@given(st.lists(st.tuples(st.sampled_from(["a", "b", "STATE", ""]), st.text()), max_size=12), st.integers(1, 200))
def test_messages_keep_their_order_and_lines_however_the_pipe_is_cut(messages, size):
    def line(number, stream, text):
        message = {"type": "RECORD", "stream": stream, "record": {"t": text}}
        return stream and json.dumps(
            {"type": "STATE", "value": [number, text]} if stream == "STATE" else message, ensure_ascii=False
        )

    data = "".join(line(number, *message) + "\n" for number, message in enumerate(messages, 1)).encode()
    pieces = (data[start : start + size] for start in range(0, len(data), size))
    reader, seen, last_state = MessageReader(keep_times=False), {}, 0
    for chunk in whole_lines(lambda _: next(pieces, b"")):
        for item in reader.read(chunk):
            if isinstance(item, RecordBlock):
                assert min(item.records.lines) > last_state
                texts = zip(item.records.lines, item.records.texts(), strict=True)
                seen |= {number: (item.stream, json.loads(text)["t"]) for number, text in texts}
            else:
                last_state, text = json.loads(bytes(item.value))
                assert last_state > max(seen, default=0)
                seen[last_state] = ("STATE", text)
    assert seen == {number: message for number, message in enumerate(messages, 1) if message[0]}
