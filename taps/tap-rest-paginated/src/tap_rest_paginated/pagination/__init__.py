"""Reads a list page by page, so that each row that is there throughout comes out once, or the read fails.

Read `paginators` (which request is next), `state`, `decision` (go on or stop) and `iterator` (the loop). The loop uses
`fetcher` and `links` to get a page, `seen_rows` to drop duplicates, and `shifts` to find rows that moved.
At the end `completeness` checks the read, `suggestions` finds the remedy if it fails, and `result` reports it.
"""
