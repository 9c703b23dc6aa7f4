"""Decides which rows an INCREMENTAL stream reads. Read `watermark`, then `bookmark` and `late_rows`."""
