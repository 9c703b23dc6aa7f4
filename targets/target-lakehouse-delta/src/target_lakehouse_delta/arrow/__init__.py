"""Turns blocks of records into Arrow columns, with no value changed.

`schemas` reads the SCHEMA, `blocks` picks a parser, and `values` types each column. The rest serve those three.
"""
