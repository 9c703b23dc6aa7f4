"""Decides which tables resume from the change log, and how much log the server may discard. It does no I/O."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from lakehouse_kit import ConnectorError, ErrorKind
from tap_inventory_postgres.catalog.identity import Server
from tap_inventory_postgres.change_log.slot import RESNAPSHOT, format_lsn, parse_lsn
from tap_inventory_postgres.state import TableState


class Resumption(NamedTuple):
    positions: Mapping[str, int]  # of the tables that the log can bring up to date
    newest: int  # of all the run's tables, or 0 if none has a position

    def position_to_confirm(self, reading: Collection[str]) -> int:
        """A table that has failed, or that cannot go on from its position, must not keep the server's log."""
        return min((position for name, position in self.positions.items() if name in reading), default=self.newest)


def decide(
    states: Mapping[str, TableState], shapes: Mapping[str, str], server: Server, slot: str, log: tuple[int, int] | None
) -> Resumption:
    """`states` has each stream with a position, `shapes` the run's tables, and `log` the range that the slot holds."""
    ours = {name: _position(state) for name, state in states.items() if server.owns(state)}
    if not ours and any(name in states for name in shapes):
        remedy = f"Check host, port and database. {RESNAPSHOT}"
        raise ConnectorError(
            "the state's position is in the log of another server.", remedy, kind=ErrorKind.CONFIGURATION
        )
    if not (positions := {name: ours[name] for name in shapes if name in ours}):
        return Resumption({}, 0)
    if log is None:
        raise ConnectorError(
            f"the slot {slot!r} is gone, and the changes that it held with it.",
            RESNAPSHOT,
            kind=ErrorKind.RELOAD_REQUIRED,
        )
    confirmed, end = log
    if not confirmed <= (newest := max(ours.values())) <= end:
        cause = f"the state is at {format_lsn(newest)}, but the slot {slot!r} holds only {format_lsn(confirmed)} to "
        cause += f"{format_lsn(end)}: another pipeline shares it, or the state is an old one."
        raise ConnectorError(cause, RESNAPSHOT, kind=ErrorKind.RELOAD_REQUIRED)
    # One that is behind the slot was left out of some runs, or failed in them.
    current = {name: at for name, at in positions.items() if at >= confirmed and states[name].shape == shapes[name]}
    return Resumption(current, max(positions.values()))


def _position(state: TableState) -> int:
    try:
        return parse_lsn(str(state.lsn))
    except ValueError:
        raise ConnectorError("the state's lsn is not this tap's.", RESNAPSHOT, kind=ErrorKind.RELOAD_REQUIRED) from None
