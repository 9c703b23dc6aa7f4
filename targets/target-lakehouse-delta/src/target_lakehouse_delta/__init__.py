"""A Singer target for Delta tables, on a local disk or in Microsoft Fabric.

A row passes `target`, `run`, `singer/`, `coordinator`, `stream_loader` (which asks `commit/`), `sink/`, `arrow/`,
and `delta/` or `files/`. `audit/` records the result.
"""

import logging

logger = logging.getLogger("target-lakehouse-delta")
