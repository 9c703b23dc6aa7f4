"""Reads the lakehouse. Start with `history`, which `failed_runs` corrects, then `health`, `run_list` and `lateness`.

`audit_entries` has the helpers for one entry of the history. `plain_words` explains failures.
`comparison` and `sql` stand alone.
"""
