"""`with-receipts TAP`: puts receipts around the output of a tap that sends none.

`with_receipts_launcher`, beside this package, starts the tap. `run` reads its output and waits for its exit code.
`messages` splits that output, and `extracts` counts the rows and adds the receipts. `snapshots` decides whether a
stream sends every row, from what `catalog` and `tap_state` find and from the order of the messages.
`tap_log` passes on the tap's log.

To start quickly, the launcher skips the kit's `__init__`. So import each name from the module that defines it.
"""
