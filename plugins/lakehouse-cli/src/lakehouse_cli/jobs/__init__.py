"""Runs Meltano jobs. `runner` makes a run, `run_log` follows it, and `run_store` starts, stops and saves it.

`recovery` closes the runs that were killed, and `triggers` starts a run when a file appears.
"""
