"""Measures how much log each replication slot retains. It tests the tap, since a slot grows while no load runs."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from lakehouse_cli.alerts.transitions import Condition
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.log_parsing import Metric
from lakehouse_cli.sources.ad_hoc import AdHocTap
from lakehouse_kit import ConnectorError, private_folder

INTERVAL = timedelta(minutes=30)
METRIC = "replication_slot_lag_bytes"
_TEST_SECONDS = 60
_REMEDY = "The log is released after two successful runs of its job. If the slot is no longer used, drop it."


def is_due(folder: Path) -> bool:
    """Whether the slots were last measured long enough ago. If so, they count as measured now."""
    marker, now = folder / "slots-measured", datetime.now(UTC).timestamp()
    if marker.exists() and 0 <= now - marker.stat().st_mtime < INTERVAL.total_seconds():
        return False
    with suppress(OSError):
        marker.touch()
    return True


def slot_conditions(context: CliContext) -> Iterator[Condition]:
    settings = context.settings
    for extractor in context.project.extractors:
        for metric in _slot_metrics(context, extractor):
            megabytes, limit = metric.value / 1e6, settings.max_slot_lag_mb
            is_lagging = megabytes > limit
            cause = f"The database keeps {megabytes:,.0f} MB of log for it, and the limit is {limit:,} MB."
            yield Condition(
                subject="slot",
                name=f"{metric.tags.get('slot')} of {extractor}",
                state="lagging" if is_lagging else "ok",
                at=datetime.now(UTC),
                cause=f"{cause} That log can fill the server's disk." if is_lagging else cause,
                detail=_REMEDY if is_lagging else "",
                owner=settings.owner_of(extractor, extractor),
            )


def _slot_metrics(context: CliContext, extractor: str) -> list[Metric]:
    project = context.project
    with suppress(ConnectorError):  # the job's own failure says what is wrong
        if project.is_kit_tap(extractor) and project.uses_change_log(extractor):
            with private_folder() as scratch:
                tap = AdHocTap(project, extractor, scratch, _TEST_SECONDS, discover=True)
                return [metric for metric in tap.test_metrics() if metric.metric == METRIC]
    return []
