"""Runs Meltano jobs. `runner` makes a run, `run_log` follows it, `run_store` saves it, and `triggers` starts one."""
