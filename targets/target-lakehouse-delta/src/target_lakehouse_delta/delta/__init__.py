"""Writes tables, files and the audit log."""
