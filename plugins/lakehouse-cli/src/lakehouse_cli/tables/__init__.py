"""Reads the lakehouse. Start with `history`, which `failed_runs` corrects, then `health` and `lateness`.

`audit_entries` has the helpers for one entry of the history. `comparison` and `sql` stand alone.
"""
