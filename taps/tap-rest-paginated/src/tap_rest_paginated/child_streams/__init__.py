"""Reads a child stream once for each row of its parent. Read `reader`, then `call_template` and `parent_columns`."""
