"""Connects to the server. Read `factory`, then `parameters`, `tunnel`, `session` and `errors`."""
