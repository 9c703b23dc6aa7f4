"""Reads only what has changed since the bookmark, and decides how far the bookmark may move.

Read `reader` first. It uses `replication_key` and `timestamps`. `state` checks a saved bookmark, and saves the next.
"""
