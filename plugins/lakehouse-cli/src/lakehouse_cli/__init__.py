"""The `lakehouse` command. `main` finds a module in `commands/`, which calls the other folders."""
