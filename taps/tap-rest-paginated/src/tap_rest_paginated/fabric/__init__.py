"""Accepts the settings of a Fabric or Data Factory Copy activity, as they are pasted.

`rules` parses its pagination rules, and `paging` turns them into a paginator. `column_mappings` turns records into
rows, and `column_types` converts their values.
"""
