"""Checks that keep a load from harming a table. They write nothing, but return the metadata to commit.

They run in this order: `lost_rows` (with `restores`), `source_identity`, `refusals`, `log_positions`, `masks`.
"""
