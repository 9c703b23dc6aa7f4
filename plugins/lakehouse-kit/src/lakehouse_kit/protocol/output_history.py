"""What the state remembers of a stream's earlier output, because other targets' tables still depend on it."""

from typing import Any

import msgspec

from lakehouse_kit.protocol.receipts import Mode, Proof

HISTORY_KEY = "output"


class OutputHistory(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """It is kept under the name that the stream maps give, and has only fields that were sent."""

    version: int | None = None  # of the last snapshot that was activated
    rows: int = 0  # in that snapshot
    # The types that each inferred field has had. Meltano would merge an object with the one before it.
    field_types: list[tuple[str, list[str]]] = []
    rules: str | None = None  # a digest of the selection and the stream map under which those fields were sent

    def version_for(self, mode: Mode, started_ms: int) -> int | None:
        """Return the version of an extract's rows. Changes join the active version, and so leave when it does."""
        return max(started_ms, (self.version or 0) + 1) if mode is Mode.SNAPSHOT else self.version

    def may_activate(self, rows: int, proof: Proof) -> bool:
        """Whether a complete snapshot may delete the last one's rows. Our target has the same guard."""
        is_unproven = proof is Proof.NONE or (not rows and proof is not Proof.SOURCE_COUNT)
        return not (is_unproven and 2 * rows < self.rows)


def history_in(bookmark: dict[str, Any]) -> OutputHistory | None:
    try:
        return msgspec.convert(bookmark.get(HISTORY_KEY), OutputHistory)
    except msgspec.ValidationError:
        return None
