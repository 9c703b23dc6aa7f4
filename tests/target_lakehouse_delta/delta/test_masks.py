import pyarrow as pa
from deltalake import CommitProperties, Transaction, write_deltalake

from lakehouse_kit.fields.masks import nested_masks
from lakehouse_kit.protocol.receipts import digest
from tests.support.programs import finish, send, wait_for
from tests.support.singer import TEXT, extract, receipt, record, schema

DECLARED = schema(keys=["id"], ssn=TEXT)


def test_only_a_new_mask_clears_the_rows_that_do_not_come_again(lakehouse):
    def changes(id, values, **fields):
        return extract(
            [record({"id": key, "ssn": values[key]}) for key in values], "changes", DECLARED, id=id, **fields
        )

    masked, other = {"masks": {digest("ssn"): "a"}}, {"masks": {digest("ssn"): "b"}}
    lakehouse.load(
        *changes("unmarked", {1: "A1", 2: "A2"}),
        *changes("adopts", {2: "A2"}, **masked),
        *changes("refreshes", {2: "A2"}, **masked),
        *changes("trial", {2: "B2"}, status="partial", **other),
        *changes("resumes", {3: "B3"}, resumes=True, **other),
    ).ok()
    assert lakehouse.column("ssn") == ["A1", "B2", "B3"]

    # Its second commit leaves the rows of its first alone.
    opening, *first, _ = changes("rereads", {2: "B2"}, **other)
    checkpoint = receipt("running", 1, "changes", id="rereads", **other)
    target = lakehouse.start(opening, *first, checkpoint, max_commit_interval=0.01)
    wait_for(lambda: lakehouse.column("ssn") == [None, "B2", None], "the first commit")
    send(target, record({"id": 3, "ssn": "B3"}), receipt("complete", 2, "changes", id="rereads", **other))
    finish(target).ok()
    assert lakehouse.column("ssn") == [None, "B2", "B3"]
    assert lakehouse.last_audit("schema_changes") == "cleared ssn (newly hidden)"


def test_a_job_is_told_that_another_jobs_mask_has_cleared_its_rows(lakehouse):
    def job(chain, key, at, *, resumes=False, **masks):
        facts = {"stamp": {"chain": chain, "at": at}, "resumes": resumes, "masks": masks}
        return extract([record({"id": key, "ssn": "x"})], "changes", DECLARED, id=f"{chain}.{key}.{resumes}", **facts)

    masked = {digest("ssn"): "a"}
    lakehouse.load(*job(1, 1, 1), *job(2, 2, 2, **masked), *job(2, 3, 2, resumes=True, **masked)).ok()
    lakehouse.load(job(1, 4, 1, resumes=True)).failed("lacks values", "--full-refresh")
    assert lakehouse.column("ssn") == [None, "x", "x"]
    lakehouse.load(*job(1, 1, 3), *job(1, 4, 3, resumes=True), *job(2, 5, 2, resumes=True, **masked)).ok()
    assert lakehouse.column("ssn") == ["x"] * 5


def test_table_of_format_1_adopts_newer_kinds_of_mask_and_loses_a_hidden_objects_flattened_columns(lakehouse):
    hidden = {digest("person"): digest("left out")}
    # The release stored this number for a field that is left out.
    numbers = {"masks": 2, f"mask.{digest('person')}": 42653660290101430}
    stored = CommitProperties(app_transactions=[Transaction(f"lakehouse.{name}", numbers[name]) for name in numbers])
    rows = pa.table({"id": [1], "person__ssn": ["secret"], "address": ['{"town": "Oslo"}']})
    write_deltalake(lakehouse.path / "Tables/items", rows, commit_properties=stored)
    declared, nested = schema(keys=["id"], address=TEXT), nested_masks(["address.street"])
    lakehouse.load(extract([record({"id": 2})], "changes", declared, masks=hidden, nested_masks=nested)).ok()
    assert lakehouse.rows()[0] == {"id": 1, "person__ssn": None, "address": '{"town": "Oslo"}'}
