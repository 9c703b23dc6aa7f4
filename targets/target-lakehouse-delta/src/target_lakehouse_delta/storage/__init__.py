"""Where data is kept: `locations` finds the tables in a `store`, and the `spool` holds uncommitted rows."""
