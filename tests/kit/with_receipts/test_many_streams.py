"""The wrapper's receipts do not grow with the square of the number of streams."""

from tests.kit.with_receipts.wrapping import entry, receipts, wrap
from tests.support.singer import records, schema, state


def test_a_state_has_only_the_latest_receipts_and_still_is_a_checkpoint(lakehouse):
    names = ["a", "b", "c"]
    messages = [
        [schema(name, ["id"]), records([1], name), state({"at": name}), state({"done": name})] for name in names
    ]
    result = wrap(messages, streams=[entry(name, "INCREMENTAL") for name in names])
    sent = [message["value"] for message in result.messages if message["type"] == "STATE"]
    assert [list(value["with_receipts"]["extracts"]) for value in sent[:-1]] == [[name] for name in "aaabbbccc"]
    assert list(receipts(result)) == names
    crashed = lakehouse.load(b"".join(result.out.splitlines(keepends=True)[:-1])).failed("still open")
    assert crashed.messages[-1]["done"] == "c"
    assert [lakehouse.ids(name) for name in names] == [[1]] * 3
