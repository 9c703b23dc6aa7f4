"""Copies rows from one consistent snapshot. Read `shared`, then `reader` and `copy`."""
