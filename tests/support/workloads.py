"""Singer input as our taps send it night after night, for counting and timing the target's requests to a store."""

from tests.support.singer import receipt, records, schema


def nightly_run(night, mode="snapshot", streams=("items",), rows=100):
    """A snapshot of each stream, or else its new rows, which follow those of the night before."""
    first = 0 if mode == "snapshot" else night * rows
    fields = {"mode": mode, "id": f"night {night}", "resumes": mode != "snapshot" and night > 0, "masks": {}}
    before, after = ({"chain": 1, "at": at} for at in (night, night + 1))
    messages = [receipt("running", stream=stream, stamp=before, **fields) for stream in streams]
    for stream in streams:
        messages += [
            schema(stream, keys=["id"]),
            records(range(first, first + rows), stream, night=night),
            receipt("complete", rows, stream=stream, source_rows=rows, stamp=after, **fields),
        ]
    return messages


def follower(commits, partitions=32):
    """A log with one event in each partition before each checkpoint. Load it with `batch_size_rows: 1`."""
    messages = [receipt("running", mode="log", masks={}), schema()]
    for number in range(commits):
        reached = dict.fromkeys(map(str, range(partitions)), number)
        messages += [records([number], part=partition) for partition in reached]
        messages.append(receipt("running", (number + 1) * partitions, "log", reached=reached, masks={}))
    return [*messages, receipt("complete", commits * partitions, "log", masks={})]
