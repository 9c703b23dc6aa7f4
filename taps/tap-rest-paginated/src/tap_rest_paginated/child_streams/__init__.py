"""Reads a child stream once for each row of its parent. Read `call_template`, `parent_columns`, then `reader`."""
