"""Decides what to read. Read `options`, `relations` and `plan`, then the checks in `keys` and `identity`.

`discovery` serves `--discover` and `--test`.
"""
