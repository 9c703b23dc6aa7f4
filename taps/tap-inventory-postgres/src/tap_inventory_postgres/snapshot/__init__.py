"""Copies rows from one consistent snapshot. Read `shared`, then `reader`, `rows` and `copy`.

`shards` has workers read large tables in parallel, in the `ranges` of their pages.
"""
