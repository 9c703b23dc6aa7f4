"""Writes a load: each of the `load_methods` chooses the rows, and `commits` writes them. Start with those two."""
