"""The wrapper's logic, in process."""

import json

import msgspec
from with_receipts_launcher import split_state

from lakehouse_kit.with_receipts.catalog import parse_catalog
from lakehouse_kit.with_receipts.extracts import Extracts, WrapperState
from lakehouse_kit.with_receipts.messages import split_messages
from tests.support.programs import Result
from tests.support.singer import as_bytes


def wrap(*messages, streams=(), state=None):
    """Return the wrapper's output for a tap that prints the messages and exits with 0."""
    given, own = split_state(json.dumps({} if state is None else state))
    extracts = Extracts(parse_catalog({"streams": streams}), given, msgspec.json.decode(own, type=WrapperState), [])
    output = [text for lines in split_messages(as_bytes(messages)) for text in extracts.take(lines)]
    return Result(0, b"".join(output) + extracts.complete(), "")


def receipts(result):
    return result.state["with_receipts"]["extracts"] if result.out else {}


def modes(result):
    return {name: receipt["mode"] for name, receipt in receipts(result).items()}


def entry(name, method="FULL_TABLE", **metadata):
    """A selected stream of a catalog."""
    root = {"selected": True, "replication-method": method}
    root |= {key.replace("_", "-"): value for key, value in metadata.items()}
    return {"tap_stream_id": name, "stream": name, "metadata": [{"breadcrumb": [], "metadata": root}]}
