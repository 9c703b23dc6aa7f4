"""A connector's configuration: typed `settings`, what `meltano` passes on, and the `private_files` that hold it."""
