"""Reads Singer messages: `chunks` cuts the input at line ends, and `messages` or `parallel` parses the lines.

`batch_files` reads the files that a BATCH message names.
"""
