"""Saves each response under `raw_uri`, without secrets, and replays a saved run in place of the API.

Read `manifest` for the stored format, then `writer`, which uses `hidden_fields`, `page_secrets`, `redaction` and
`store`, and then `replay`.
"""
