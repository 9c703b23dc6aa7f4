"""A Singer target for Delta tables, on a local disk or in Microsoft Fabric."""

import logging

logger = logging.getLogger("target-lakehouse-delta")
