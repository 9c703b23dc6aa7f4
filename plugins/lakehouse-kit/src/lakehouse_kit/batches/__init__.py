"""BATCH output: rows go into files, and the pipe carries only their names. `writer` fills the files of `storage`."""
