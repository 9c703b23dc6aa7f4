"""Deletes the expired files of a table's `_delta_log`. The library's own cleanup deletes in batches, and too much."""

import re
from datetime import UTC, datetime, timedelta

from deltalake import DeltaTable

from target_lakehouse_delta.delta.guards import lost_rows
from target_lakehouse_delta.delta.metadata import commit_properties, pack_stamp
from target_lakehouse_delta.delta.table import Table
from target_lakehouse_delta.delta.transaction import commit_no_rows, flush_commits

_VERSIONED = re.compile(r"/_delta_log/\.?(\d{20})\.([^/]+)$")
#: A reader that has opened the table from a checkpoint may need it for this long.
_READER_TIME = timedelta(hours=1)


def expire_log(table: Table, retention: timedelta, *, dry_run: bool) -> dict[str, int]:
    """Delete what no version within `retention` needs, and return those files' sizes.

    The last load's commit and all later ones stay, since the next load looks among them for a RESTORE. Of the
    checkpoints, only the oldest and the newest are needed: each repeats the whole table's state.
    """
    now = datetime.now(UTC)
    files = {  # by path: the version, the rest of the name, the time and the size
        item["path"]: (int(name[1]), name[2], item["last_modified"], item["size"])
        for item in table.store.files.list(f"{table.path}/_delta_log").collect()
        if (name := _VERSIONED.search(item["path"]))
    }
    commits = {version: at for version, kind, at, _ in files.values() if kind == "json"}
    checkpoints = {version for version, kind, _, _ in files.values() if kind.startswith("checkpoint.")}
    oldest = min(commits, default=table.version)
    in_force_then = max((version for version, at in commits.items() if at <= now - retention), default=0)
    loads = (commit.version for commit, is_in_force in lost_rows.history(table) if is_in_force and commit.id)
    # `base` is the version of the oldest checkpoint that stays.
    first_kept = base = min(in_force_then, next(loads, table.version))
    if first_kept <= oldest:  # no commit expires, and a log that was cut before has its base already
        first_kept = 0
        base = min((one for one in checkpoints if one >= oldest - 1), default=table.version) if oldest else 0
    elif not dry_run:
        latest = _rewind_stamps(table)
        for version in sorted({first_kept, latest}):  # also if it has one, which may be half written
            DeltaTable(table.store.address(table.path), version, table.store.options).create_checkpoint()
            flush_commits(table, version, version)
    in_use = max((version for version in checkpoints if commits.get(version, now) < now - _READER_TIME), default=0)
    expired = {
        path: size
        for path, (version, kind, _, size) in sorted(files.items())
        if version < first_kept or (kind.startswith("checkpoint.") and base < version < in_use)
    }
    if not dry_run:
        table.store.delete(list(expired))
    return expired


def _rewind_stamps(table: Table) -> int:
    """Set back the stamps that a RESTORE has undone, while the history tells of it. Return the table's version."""
    undone, in_force = set[int](), dict[int, int]()
    for commit, is_in_force in lost_rows.history(table):
        if commit.chain is not None and commit.chain not in in_force:
            if is_in_force:
                in_force[commit.chain] = commit.stamp
            else:
                undone.add(commit.chain)
    stamps = {key: at for chain in undone for key, at in pack_stamp(chain, in_force.get(chain, 0)).items()}
    if updates := table.metadata.changed(stamps):
        commit_no_rows(table, commit_properties(updates, exclusive=True))
        flush_commits(table, table.version)
    return table.version + bool(updates)
