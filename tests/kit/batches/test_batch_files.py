import os
import time

from tests.support.programs import run


def test_run_removes_its_temporary_batch_files_that_are_over_a_day_old(command, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    hours_old = {"lakehouse-batch-old.jsonl": 25, "lakehouse-batch-recent.jsonl": 23, "another-programs.jsonl": 25}
    for name, hours in hours_old.items():
        (temporary / name).touch()
        os.utime(temporary / name, (time.time() - 3600 * hours,) * 2)
    batches = {"encoding": {"format": "jsonl"}}
    result = run(command([[{"id": 1}]], batch_config=batches), env={"TMPDIR": str(temporary)}).ok()
    (url,) = next(message["manifest"] for message in result.messages if message["type"] == "BATCH")
    left = {path.name for path in temporary.iterdir()}
    assert left == {"lakehouse-batch-recent.jsonl", "another-programs.jsonl", url.rpartition("/")[2]}
