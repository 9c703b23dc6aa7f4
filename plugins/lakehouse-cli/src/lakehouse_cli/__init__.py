"""The `lakehouse` command. `main` finds a module in `commands/`, which calls the other folders.

`run` goes through `project` and `jobs`, `reconcile` through `sources` and `tables`, and `status` through `tables`.
"""
