"""Commits a stream's rows to a Delta table.

Start at `destination`: it takes a `request`, has the `guards` check it against the `table` and its `metadata`, and
runs one of the `writers` in a `transaction`. Writers plan columns with `schema_evolution` and match rows with `keys`.
"""
