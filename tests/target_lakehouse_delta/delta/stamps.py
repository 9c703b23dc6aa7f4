"""The messages of an incremental run whose receipts have stamps."""

from tests.support.singer import receipt, schema


def changes(rows, at, after=None, chain=7, mode="changes"):
    """One run, whose incoming state has the stamp `after`."""
    before = {"resumes": True, "stamp": {"chain": chain, "at": after}} if after else {}
    return [
        receipt("running", mode=mode, **before),
        schema(keys=["id"]),
        rows,
        receipt("complete", len(rows), mode, **before | {"stamp": {"chain": chain, "at": at}}),
    ]
