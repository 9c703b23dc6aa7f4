"""Reads the Meltano project. Start with `context`, then `meltano_project`, `settings` and `log_parsing`.

`system_database` reads Meltano's records of its runs, and `meltano_runs` says which pipeline each belongs to.
"""
