"""Puts a project's extractor under `with-receipts`."""
