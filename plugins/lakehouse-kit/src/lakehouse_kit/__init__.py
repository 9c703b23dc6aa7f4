"""Base classes for Singer taps whose extracts are proven whole."""

from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.receipts import Mode
from lakehouse_kit.settings import Secret, Settings
from lakehouse_kit.stream import LakehouseStream
from lakehouse_kit.tap import LakehouseTap
from lakehouse_kit.writer import Record

__all__ = ["ConnectorError", "LakehouseStream", "LakehouseTap", "Mode", "Record", "Secret", "Settings"]
