"""Where data is kept: `addresses` and `locations` find the tables, and the `spool` holds uncommitted rows."""
