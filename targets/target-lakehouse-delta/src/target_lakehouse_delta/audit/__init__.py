"""The `audit_log`, and the `open_runs` from which the rows of a killed run are recovered."""
