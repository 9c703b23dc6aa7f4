"""What any connector's process needs.

`launch` imports a `plugin`, whose `command` reads its files and turns an error into one line. `signals`, `threads`,
`logs` and `metrics` serve it while it runs.
"""
