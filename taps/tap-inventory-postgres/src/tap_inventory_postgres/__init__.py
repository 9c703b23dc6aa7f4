"""A Singer tap for PostgreSQL whose extracts are proven whole.

`tap` lists the `streams`. For each, `catalog` plans what to read over a `connection`. Its rows come from a `snapshot`
(all of them, or those that `incremental` picks) or from the `change_log`, and `types` converts them to Arrow.
"""
