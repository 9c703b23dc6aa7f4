"""Copies rows from one consistent snapshot. Read `shared`, which opens a `transaction`, then `reader` and `copy`."""
