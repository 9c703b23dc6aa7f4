"""Commits a stream's rows to a Delta table.

Read `request`, and then `destination`. The `guards` check a load against the `table` and its `metadata`. The `writers`
plan its columns with `schema_evolution`, match its rows with `keys`, and commit them in a `transaction`.
A `table_cache` opens the table for each commit, and for a remote one keeps a `log_copy` to save requests.
"""
