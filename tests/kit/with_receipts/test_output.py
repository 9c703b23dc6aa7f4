"""What the wrapper makes of a tap's lines and of its state."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from with_receipts_launcher import find_option, is_sync, split_state

from lakehouse_kit.protocol.receipts import receipts_in
from lakehouse_kit.with_receipts.messages import NotSingerError
from tests.kit.with_receipts.wrapping import entry, receipts, wrap
from tests.support.singer import as_bytes, record, records, schema, state

NAMES = st.sampled_from(["a", "b", 'c"\n'])
FIELDS = st.dictionaries(st.sampled_from(["id", "type", "stream"]), st.text(max_size=5) | st.floats())
MESSAGES = st.lists(
    st.builds(record, FIELDS, NAMES) | st.builds(schema, NAMES) | st.builds(state, st.just({"bookmarks": {"a": 1}})),
    max_size=12,
)
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["bookmarks", "a", '"}']), inner),
    max_leaves=6,
)


def saved_text(output):
    return output.splitlines()[-1].removeprefix(b'{"type":"STATE","value":')[:-1].decode()


@given(MESSAGES, st.sampled_from([b"\n", b"\r\n", b"\n \n"]), st.sampled_from([b"", b"\xef\xbb\xbf"]), st.booleans())
def test_every_other_line_passes_unchanged_and_each_receipt_counts_the_rows_before_it(messages, newline, bom, is_ended):
    lines = [json.dumps(message).encode() for message in messages]
    result = wrap(bom + newline.join(lines) + newline * is_ended if lines else b"")

    def without_state(texts):
        return [text for text in texts if json.loads(text)["type"] != "STATE"]

    assert without_state(result.out.splitlines()) == without_state(lines)
    rows, opened = Counter(), set()
    for message in result.messages:
        if message["type"] != "STATE":
            assert message["stream"] in opened
            rows[message["stream"]] += message["type"] == "RECORD"
            continue
        found = receipts_in(message["value"])
        assert all((receipt.rows or 0) == rows[name] for name, receipt in found)
        # A target saves only a STATE with a checkpoint. If that opened an extract, a tap's echo of it would too.
        assert len(found) == 1 or not any(receipt.opens for _, receipt in found)
        opened |= {name for name, receipt in found if receipt.opens}
    assert {name: one["status"] for name, one in receipts(result).items()} == dict.fromkeys(opened, "complete")


@pytest.mark.parametrize("line", ["Connecting...", "[1]", '{"stream": "items"}', '{"type": "RECORD", "str'])
def test_a_line_that_is_no_message_fails_the_run(line):
    with pytest.raises(NotSingerError):
        wrap(schema(), line, records([1]))


@given(VALUES)
def test_a_state_of_any_shape_goes_back_to_the_tap_as_it_was(value):
    assert json.loads(split_state(saved_text(wrap(schema(), state(value)).out))[0]) == value


def test_the_numbers_of_a_state_keep_their_digits():
    text = '{"bookmarks": {"items": [0.10000000000000000000001, 1e400, 1.50]}}'
    assert split_state(saved_text(wrap(schema(), f'{{"type": "STATE", "value": {text}}}').out))[0] == text


def test_a_stamp_moves_only_with_new_rows_and_outlasts_a_run_without_its_stream():
    options = {"streams": [entry("items", "INCREMENTAL")]}
    first = wrap(schema(), records([1]), state({"bookmarks": {"items": 1}}), **options)
    without = wrap(schema("other"), **options, state=first.state)
    empty = wrap(schema(), **options, state=without.state)
    last = wrap(schema(), records([2]), **options, state=empty.state)
    one, two, three = (receipts(run)["items"] for run in (first, empty, last))
    assert one["stamp"] == two["stamp"] and three["stamp"]["at"] > one["stamp"]["at"]
    assert [receipt.get("resumes") for receipt in (one, two, three)] == [None, True, True]


def test_a_tap_that_echoes_an_old_opening_receipt_is_still_wrapped():
    old = {"bookmarks": {"items": {"extract": {"id": "old", "mode": "snapshot", "status": "running"}}}}
    assert receipts(wrap(as_bytes([state(old), schema(), records([1])]), state=old))["items"]["rows"] == 1


@pytest.mark.parametrize("words", ["--state {}", "--state={}", "-s {}", "-s{}", "--stat {}", "--state a --state {}"])
def test_an_option_is_found_in_each_spelling(words):
    command = ["tap", "--config", "c.json", *(word.format(__file__) for word in words.split())]
    assert find_option(command, "--state", "-s") == (len(command) - 1, __file__)


@pytest.mark.parametrize("words", ["uv run -p 3.12 tap", "tap --properties", "tap --port 1", "tap -p --config c"])
def test_other_words_are_not_taken_for_an_option(words):
    assert find_option(words.split(), "--properties", "-p") is None


def test_a_short_option_with_a_value_is_no_request_for_help_or_discovery():
    assert is_sync(["tap", "-h", "localhost", "-d", "shop", "--version", "v2"])
    assert not any(is_sync(words.split()) for words in ("tap -h", "tap -d -c c.json", "tap -c c.json -d"))
