"""Replicates LOG_BASED streams. Read `reader`, then `publication`, `resume`, `slot`, `pgoutput` and `buffer`."""
