"""Checks that keep a load from harming a table. They write nothing, but add to the load the metadata to commit.

They run in this order: `lost_rows`, `source_identity`, `refusals`, `log_positions`, `masks`.
"""
