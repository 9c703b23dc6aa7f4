"""Decides what to read. Read `relations`, `stream` and `plan`, then the checks in `keys` and `identity`.

`discovery` serves `--discover` and `--test`.
"""
