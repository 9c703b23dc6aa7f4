"""Puts a project's extractor under `with-receipts`. `launcher` does it, and `yaml_edit` changes the one line."""
