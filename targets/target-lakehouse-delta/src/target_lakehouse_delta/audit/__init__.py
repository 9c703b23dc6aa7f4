"""Records each run: `audit_log` writes its rows, and `open_runs` recovers those of a run that was killed."""
