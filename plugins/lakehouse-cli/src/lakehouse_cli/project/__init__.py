"""Reads the Meltano project. Start with `context`, then `meltano_project`, `settings` and `log_parsing`.

`system_database` reads Meltano's records of its runs, and `job_runs` those of `lakehouse run`. `meltano_runs` joins
them, and says which pipeline each run belongs to.
"""
