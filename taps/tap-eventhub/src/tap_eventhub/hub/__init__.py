"""Gets events from the hub.

The `client` reads one connection, and `amqp_messages` turns what it brings into events. `links` runs a connection for
each partition in a thread. The `receiver` takes their batches in order, reconnects after transient `errors`, checks
the `positions` for gaps, and reports the `lag`.
"""
