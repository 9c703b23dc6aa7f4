"""Reads one parsed response as a page: its records, its total, and what it says about further pages.

Start with `pages`. It uses `records` to find the records, `envelope` for the well-known fields around them, and
`paging_signals` for any other field that hints at more. `conventions` and `selectors` are their helpers.
"""
