"""Turns blocks of records into Arrow, with no value changed."""
