"""Reads the pipe and decides what may be committed, and when."""
