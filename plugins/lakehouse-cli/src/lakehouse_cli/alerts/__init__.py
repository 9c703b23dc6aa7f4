"""Tells people when something changes. `check` ties the modules together, in this order.

`conditions` and `slots` observe, `transitions` finds what is news to a recipient, `messages` words it, and `delivery`
sends it.
"""
