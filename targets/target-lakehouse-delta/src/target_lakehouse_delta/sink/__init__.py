"""Buffers a stream's rows, checks them, and hands them to a table or a file when asked to commit.

Read `sink`, then `staging`. `context` has what the sinks of a run share.
"""
