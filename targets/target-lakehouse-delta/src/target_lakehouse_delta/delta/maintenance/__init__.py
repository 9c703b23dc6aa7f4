"""Keeps tables quick to read: `compaction`, `log_retention`, and `fabric_limits` for `lakehouse doctor`."""
