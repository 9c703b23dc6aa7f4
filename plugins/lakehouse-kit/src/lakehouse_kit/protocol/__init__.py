"""What travels down the pipe.

`blocks` are the rows as a stream yields them. `schema_inference` finds their types, and `column_types` declares those.
`messages` renders Singer messages, and `arrow_json` renders Arrow as JSON. `output`
holds messages back until their SCHEMA is known, and `state_throttle` drops a large STATE that a later one covers.
`receipts` and `output_history` go inside STATE. `lines` reads a pipe in chunks, and `frequent_states` skips most
STATEs of a tap that sends very many.
"""
