"""Lands a stream as one CSV, Parquet or JSONL file. `destination` stores what `formats` renders."""
