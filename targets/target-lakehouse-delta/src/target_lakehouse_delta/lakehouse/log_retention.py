"""Which files of a table's `_delta_log` have expired. The library's own cleanup deletes in batches, and too much."""

import re
from datetime import UTC, datetime, timedelta

from deltalake import DeltaTable

from target_lakehouse_delta.lakehouse import restores, stamps
from target_lakehouse_delta.lakehouse.table import Table

_VERSIONED = re.compile(r"/_delta_log/\.?(\d{20})\.([^/]+)$")
#: A reader that has opened the table from a checkpoint may need it for this long.
_READER_TIME = timedelta(hours=1)


def expire_log(table: Table, retention: timedelta, *, dry_run: bool) -> dict[str, int]:
    """Delete what no version within `retention` needs, and return those files' sizes.

    The last load's commit and all later ones stay, since the next load looks among them for a RESTORE. Of the
    checkpoints, only the oldest and the newest are needed: each repeats the whole table's state.
    """
    now, files = datetime.now(UTC), _log_files(table)
    commits = {version: at for version, kind, at, _ in files.values() if kind == "json"}
    last_load = next(
        (entry["version"] for entry, in_force in restores.history(table) if in_force and _is_load(entry)), None
    )
    in_force_then = max((version for version, at in commits.items() if at <= now - retention), default=0)
    first_kept = min(in_force_then, table.version if last_load is None else last_load)
    checkpoints = {version for version, kind, _, _ in files.values() if kind.startswith("checkpoint.")}
    if first_kept <= min(commits, default=0):
        first_kept = min(checkpoints) if min(commits, default=0) and checkpoints else 0
    elif not dry_run:
        stamps.rewind(table)
        for version in sorted({first_kept, table.version} - checkpoints):
            DeltaTable(table.store.address(table.path), version, table.store.options).create_checkpoint()
            table.sync(version, version)
    in_use = max((version for version in checkpoints if commits.get(version, now) < now - _READER_TIME), default=0)
    expired = {
        path: size
        for path, (version, kind, _, size) in sorted(files.items())
        if version < first_kept or (kind.startswith("checkpoint.") and first_kept < version < in_use)
    }
    if not dry_run:
        table.store.delete(list(expired))
    return expired


def _is_load(entry: restores.Entry) -> bool:
    return "lakehouse.commit" in entry


def _log_files(table: Table) -> dict[str, tuple[int, str, datetime, int]]:
    """By path: the version, the rest of the name, the time and the size."""
    items = (item for page in table.store.files.list(f"{table.path}/_delta_log") for item in page)
    return {
        item["path"]: (int(name[1]), name[2], item["last_modified"], item["size"])
        for item in items
        if (name := _VERSIONED.search(item["path"]))
    }
