"""Runs a tap's stock singer-sdk streams on the kit, so that the tap moves by changing its base class.

Such taps override any part of the SDK's record loop, so that loop runs as it is, and the kit takes the messages that it
writes. Read in this order: `stream`, which describes an SDK stream to the kit; `sync`, which takes the messages;
`records` and `bookmarks`, which it applies to rows and state; `mapper`; and `settings`, for a `config_jsonschema`.
"""
