"""Saves each response under `raw_uri`, without secrets, and replays a saved run in place of the API.

Read `manifest`, the stored format, then `writer`, which uses `hidden_fields`, `redaction` and `store`, then `replay`.
"""
