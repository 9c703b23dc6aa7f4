"""The rules for timestamps that all connectors share."""

from datetime import UTC, datetime

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def assume_utc(timestamp: datetime) -> datetime:
    """A timestamp with no offset counts as UTC."""
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
