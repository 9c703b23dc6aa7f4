"""Reads the lakehouse. Start with `history`, then `health` and `lateness`. `comparison` and `sql` stand alone."""
