"""Reads one parsed response as a page: its records, its total, and what it says about further pages.

Read `pages`, then `reader`. It uses `records` to find the records, and `envelope` for the well-known fields around
them. `paging_signals` finds any other field that hints at more. `conventions` has the usual names.
"""
