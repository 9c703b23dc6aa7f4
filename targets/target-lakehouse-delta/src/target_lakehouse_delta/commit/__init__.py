"""Decides when rows are committed and a STATE is printed. Nothing here does I/O.

Read `actions` and `policy`, then the two policies, `receipts` and `plain`, and last `held_state`.
"""
