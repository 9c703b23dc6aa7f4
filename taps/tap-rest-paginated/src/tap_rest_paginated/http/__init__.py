"""Turns a `Call` into a parsed `Response`, with retries, credentials and limits on rate, time and memory.

Read `calls`, then `transport`, which sends through `signing`, `throttle` and `session`, and then `parsing`, which uses
`http_errors` and `memory`. The other files are helpers.
"""
