"""What the audit log says that a load's proof was, and what a load without one may do."""

import sys

import pytest

from tests.support.programs import PROJECT, json_file, run
from tests.support.singer import extract, receipt, records, schema, snapshot


@pytest.mark.parametrize(
    ("messages", "proof", "verified"),
    [
        (snapshot([1], proof="source_count"), "source_count", True),
        (snapshot([1], proof="end_signal", source_rows=None), "end_signal", True),
        (snapshot([1], proof="exit_code", source_rows=None), "exit_code", False),
        (snapshot([1], proof="none", source_rows=None), "none", False),
        (snapshot([1], status="partial"), "none", False),
        ([schema(), records([1])], "none", False),
        # The receipts of a tap that is older than `proof`.
        (snapshot([1]), "source_count", True),
        (snapshot([1], source_rows=3, filtered=2), "source_count", True),
        (snapshot([1], source_rows=None), "end_signal", True),
        # A stream with several extracts has the weakest of their proofs.
        (
            [extract(records([1]), "changes"), extract([], "changes", id="two", proof="end_signal", source_rows=None)],
            "end_signal",
            True,
        ),
    ],
)
def test_verified_follows_the_proof(lakehouse, messages, proof, verified):
    lakehouse.load(messages).ok()
    assert lakehouse.last_audit("proof", "verified") == (proof, verified)


@pytest.mark.parametrize("counted", [1, 3])
def test_snapshot_that_differs_from_the_sources_count_fails(lakehouse, counted):
    lakehouse.load(snapshot([7])).ok()
    result = lakehouse.load(snapshot([1, 2], source_rows=counted, proof="source_count"))
    assert result.failed(f"counted {counted} rows", "has 2").out == b""
    assert (lakehouse.ids(), lakehouse.last_audit("execution_status", "proof")) == ([7], ("Failed", None))


def test_failed_extract_has_no_proof(lakehouse):
    lakehouse.load(receipt("running"), receipt("failed", 0, error="refused")).failed("refused")
    assert lakehouse.last_audit("proof", "verified") == (None, False)


def test_snapshot_without_a_proof_cannot_remove_most_rows(lakehouse):
    unproven = {"proof": "none", "source_rows": None}
    lakehouse.load(snapshot(range(10))).ok()
    lakehouse.load(snapshot(range(4), **unproven)).failed("4 rows would replace 10", "allow_shrink")
    assert len(lakehouse.ids()) == 10
    lakehouse.load(snapshot(range(5), **unproven)).ok()
    lakehouse.load(snapshot([1, 2], proof="end_signal", source_rows=None)).ok()
    lakehouse.load(snapshot([], **unproven), streams={"items": {"allow_shrink": True}}).ok()
    assert lakehouse.ids() == []


@pytest.mark.parametrize(("counted", "proof"), [(None, "end_signal"), (2, "source_count"), (3, None)])
def test_kit_names_the_proof_and_fails_a_wrong_count_for_any_target(tmp_path, counted, proof):
    config = json_file(tmp_path, {"blocks": {"items": [[{"id": 1}, {"id": 2}]]}, "source_rows": counted})
    result = run([sys.executable, PROJECT / "tests/kit/example_tap.py", "--config", config])
    closing = (result.ok() if proof else result.failed("counted 3 rows")).receipt()
    assert (closing["status"], closing.get("proof")) == ("complete" if proof else "failed", proof)
