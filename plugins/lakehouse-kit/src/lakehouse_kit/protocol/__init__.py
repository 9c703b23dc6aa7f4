"""What travels down the pipe.

`blocks` are the rows as a stream yields them, and `schema_inference` describes them. `messages` writes Singer
messages, `batch_files` writes rows to files, and `arrow_json` renders Arrow as JSON. `receipts` go inside STATE.
`lines` reads a pipe in chunks.
"""
