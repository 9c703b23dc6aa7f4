"""Decides which fields may land, and in what form. No other folder makes that decision.

Start at `policy`, which joins the others: `selection` picks the fields, `stream_maps` transforms them,
`parent_columns` follows a child's link to its parent through a map, and `masks` tells the target what is hidden.
"""
