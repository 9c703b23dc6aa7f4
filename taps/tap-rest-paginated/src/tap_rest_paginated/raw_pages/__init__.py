"""Saves each response under `raw_uri`, without secrets, and replays a saved run in place of the API.

Read `store`, the stored format, then `writer`, which uses `hidden_fields` and `redaction`, and then `replay`.
"""
