"""One writer for each load method: `append`, `overwrite` and `upsert`. Read `load` first, which they share."""
