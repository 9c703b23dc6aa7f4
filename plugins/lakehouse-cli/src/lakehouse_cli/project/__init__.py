"""Reads the Meltano project. Start with `context`, then `meltano_project`, `settings` and `log_parsing`."""
