"""The input of a commit."""

import uuid
from dataclasses import dataclass, field

import pyarrow as pa

from lakehouse_kit.protocol.receipts import Receipt
from target_lakehouse_delta.settings import LoadMethod, StreamSettings
from target_lakehouse_delta.storage.spool import Block


@dataclass(frozen=True, kw_only=True)
class CommitRequest:
    """The rows that one commit is asked to store, and all that is known about them."""

    method: LoadMethod
    blocks: list[Block]
    declared: pa.Schema  # the columns of the latest SCHEMA
    keys: tuple[str, ...] = ()  # the last row of each key wins; without keys all rows stay
    soft_delete_keys: tuple[str, ...] = ()  # with `hard_delete: false`: by these a snapshot finds the deleted rows
    case_insensitive: frozenset[str] = frozenset()  # the keys that match without regard to case
    parents: list[Block] = field(default_factory=list)  # later rows replace all children of these parents
    masks: dict[str, str] = field(default_factory=dict)  # of the target's own stream maps, as a receipt has the tap's
    separator: str | None = None  # if the target flattens objects: what joins the names
    inferred: bool = False  # the schema lists only the fields that the tap happened to see
    hard_delete: bool = True
    keep_metadata: bool = False
    rejected: int = 0  # rows that went to the quarantine instead
    receipt: Receipt | None = None
    version: int | None = None  # the Singer table version that this commit makes active
    closed: bool = True  # the tap has said that it is done
    settings: StreamSettings = field(default_factory=StreamSettings)
    run_id: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)
