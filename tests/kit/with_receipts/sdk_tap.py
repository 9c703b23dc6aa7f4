"""A stock singer-sdk tap with three generations of streams and two unrelated ones, run in process."""

import io
import logging
from contextlib import redirect_stdout
from dataclasses import dataclass

from singer_sdk import Stream, Tap

COLUMNS = ("id", "day", "region", "order", "line")
SCHEMA = {"type": "object", "properties": {name: {"type": ["integer", "null"]} for name in COLUMNS}}
STREAMS = ("accounts", "orders", "lines", "notes", "zones")


@dataclass(frozen=True)
class Design:
    """How the tap is written. `orders` has the child `lines`, which has the child `notes`."""

    incremental: frozenset
    selected: frozenset
    has_partitions: bool = False
    state_keys: tuple | None = None  # the children's `state_partitioning_keys`
    empty: frozenset = frozenset()


def sync(design, days, state):
    """Return the catalog and the output of a run. Each stream has a row for each day."""

    class Base(Stream):
        schema, primary_keys = SCHEMA, ("id",)

        def get_records(self, context):
            start = self.get_starting_replication_key_value(context) if self.replication_key else None
            for day in () if self.name in design.empty else days:
                if day >= (start or 0):
                    yield {"id": day, "day": day}

        def get_child_context(self, record, context):
            return {"region": 1, **(context or {}), self.name.removesuffix("s"): record["id"]}

    classes = {}
    for name in STREAMS:
        members = {"name": name, "replication_key": "day" if name in design.incremental else None}
        if parent := {"lines": "orders", "notes": "lines"}.get(name):
            keys = None if design.state_keys is None else list(design.state_keys)
            members |= {"parent_stream_type": classes[parent], "state_partitioning_keys": keys}
        elif design.has_partitions:
            members["partitions"] = [{"region": 1}, {"region": 2}]
        classes[name] = type(name, (Base,), members)

    class SampleTap(Tap):
        name = "tap-sample"

        def discover_streams(self):
            return [one(self) for one in classes.values()]

    logging.disable()
    try:
        catalog = SampleTap(config={}).catalog_dict
        for entry in catalog["streams"]:
            root = next(one["metadata"] for one in entry["metadata"] if not one["breadcrumb"])
            root["selected"] = entry["tap_stream_id"] in design.selected
        with redirect_stdout(io.StringIO()) as output:
            SampleTap(config={}, catalog=catalog, state=state).sync_all()
    finally:
        logging.disable(logging.NOTSET)
    return catalog, output.getvalue()
