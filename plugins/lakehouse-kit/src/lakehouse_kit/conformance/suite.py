"""Defines the conformance checks, and runs them for one tap and config."""

import os
import shutil
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal
from unittest import SkipTest

from msgspec import Struct

from lakehouse_kit.config.credentials import texts
from lakehouse_kit.config.private_files import private_folder
from lakehouse_kit.config.settings import nearest
from lakehouse_kit.conformance import catalogs, proofs, records
from lakehouse_kit.conformance.messages import Row, State, only, row_counts
from lakehouse_kit.conformance.program import Program, Run
from lakehouse_kit.conformance.resuming import Checkpoint, RowDigests, spread
from lakehouse_kit.conformance.runs import Runs
from lakehouse_kit.conformance.secrets import is_within
from lakehouse_kit.errors import ConnectorError, excerpt
from lakehouse_kit.protocol.receipts import receipts_in

CHECKS = ("discovery", "run", "order", "schema", "selection", "resume", "sigterm", "receipts", "secrets")
MAX_PROBLEMS = 10

#: A check yields its problems, and returns what it proved if there are none.
Check = Generator[str, None, str]
Result = Literal["ok", "failed", "skipped"]
Argument = str | os.PathLike[str]


class Finding(Struct, frozen=True):
    check: str
    result: Result
    #: The problems, or what was proved, or why nothing could be.
    details: Sequence[str]


class Suite(ExitStack):
    """Checks one tap with one config. Use it in a `with`, which removes the config and the tap's output."""

    def __init__(
        self,
        command: Argument | Sequence[Argument],
        config: Mapping[str, Any],
        *,
        catalog: Mapping[str, Any] | None = None,
        catalog_option: str = "--catalog",
        secrets: Collection[str] = (),
        timeout: float = 300,
        max_resumes: int = 20,
        allow_change_log: bool = False,
    ) -> None:
        super().__init__()
        try:
            given = None if catalog is None else catalogs.checked(catalog)
        except ValueError as error:
            raise ConnectorError(f"That is not a Singer catalog ({error}).", "Start from --discover.") from None
        settings = dict(texts(config))
        for name in secrets:
            if not any(is_within(setting, name) for setting in settings):
                hint = nearest(name, settings or [""])
                raise ConnectorError(f"The config has no text at {name!r}.", f"Did you mean {hint!r}?")
        self._max_resumes = max_resumes
        arguments = [command] if isinstance(command, str | os.PathLike) else command
        program = Program([os.fspath(one) for one in arguments], self.enter_context(private_folder()), timeout)
        self._runs = Runs(program, dict(config), given, catalog_option, secrets, allow_change_log)

    def check(self, name: str) -> Finding:
        """Run one of `CHECKS`."""
        if name not in CHECKS:
            raise ConnectorError(f"There is no check named {name!r}.", f"Did you mean {nearest(name, CHECKS)!r}?")
        steps: Check = getattr(self, f"_check_{name}")()
        problems: dict[str, None] = {}
        result: Result = "ok"
        try:
            while len(problems) < MAX_PROBLEMS:
                problems[next(steps)] = None
        except StopIteration as end:
            remark = end.value
        except SkipTest as skip:
            result, remark = "skipped", str(skip)
        details = [excerpt(self._runs.secrets.redacted(line), 500) for line in problems or [remark]]
        return Finding(name, "failed" if problems else result, details)

    def require(self, name: str) -> None:
        """For a test: fail or skip as the check does."""
        finding = self.check(name)
        if finding.result != "ok":
            raise (AssertionError if finding.result == "failed" else SkipTest)("\n".join(finding.details))

    def _check_discovery(self) -> Check:
        if isinstance(found := self._runs.discovered, str):
            if "discover" not in str(self._runs.about.get("capabilities")) and not self._runs.first.failure:
                raise SkipTest("The tap runs, but prints no catalog.")
            yield found
            return ""
        ids = Counter(entry["tap_stream_id"] for entry in found["streams"])
        yield from (f"Two streams have the id {name!r}." for name in ids if ids[name] > 1)
        if not ids:
            yield "The catalog has no stream. Check the config, and what its user may read."
        return f"{len(ids):,} stream(s)."

    def _check_run(self) -> Check:
        if self._runs.first.failure:
            yield self._runs.first.failure
        elif not self._runs.counts:
            yield "The tap sent no row, so nothing can be proved. Use a source that has some."
        return f"{self._runs.counts.total():,} rows in {len(self._runs.counts):,} stream(s)."

    def _check_order(self) -> Check:
        yield from records.order_problems(self._runs.successful)
        yield from records.version_problems(self._runs.successful)
        return "Each line is a Singer message, each SCHEMA comes before its rows, and no activation deletes new rows."

    def _check_schema(self) -> Check:
        yield from records.schema_problems(self._runs.successful)
        return "Each row fits its schema, and has its key."

    def _check_selection(self) -> Check:
        by_size, full = [stream for stream, _ in self._runs.counts.most_common()], self._runs.catalog
        if not (self._runs.successful and full and (streams := list(catalogs.entries(full, by_size)))):
            raise SkipTest("No stream with rows is in a catalog.")
        run = self._runs.sync(f"the run without {streams[0]!r}", catalogs.without_stream(full, streams[0]))
        if streams[0] in (counts := row_counts(run)):
            yield f"Stream {streams[0]!r} was deselected, and still sent rows."
        if len(streams) > 1:  # with nothing left to send, a tap may refuse
            yield from _emptied(run, streams[1:], counts)
        catalog, dropped = catalogs.without_fields(full, streams)
        if dropped:
            run = self._runs.sync("the run with fields deselected", catalog)
            yield from _emptied(run, streams, row_counts(run))
            for row in only(Row, run):
                if sent := dropped.get(row.stream, set()) & row.record.keys():
                    yield f"Stream {row.stream!r} still sent deselected fields: {', '.join(sorted(sent))}."
        return f"A deselected stream and {sum(map(len, dropped.values())):,} deselected field(s) stayed out."

    def _check_resume(self) -> Check:
        rows = self._runs.rows
        if not (tried := spread(list(rows.checkpoints.values()), self._max_resumes)):
            raise SkipTest("The tap sends no STATE.")
        unstable = []
        for checkpoint in tried:
            label = f"the run from the STATE on line {checkpoint.line}"
            unstable += yield from self._losses(rows, checkpoint, label)
        if unstable:
            raise SkipTest(f"Stream {unstable[0]!r} differs from run to run. Use a source that does not change.")
        return f"No row is lost from {len(tried):,} of {len(rows.checkpoints):,} distinct STATE(s)."

    def _check_sigterm(self) -> Check:
        if os.name != "posix":
            raise SkipTest("This system has no SIGTERM.")
        run = self._runs.stopped()
        yield from proofs.stop_problems(run, self._runs.counts)
        sent = RowDigests(run)
        if sent.last and not self._runs.rows.has_one_like(sent.last):  # the others are for the resume check
            yield from self._losses(sent, sent.last, "the run from the last STATE after SIGTERM")
        return f"Exit code {run.code}, after {row_counts(run).total():,} of {self._runs.counts.total():,} rows."

    def _check_receipts(self) -> Check:
        last = None
        try:
            for state in only(State, self._runs.successful):
                last = state.value if dict(receipts_in(state.value)) else last
            if last is None:
                raise SkipTest("The tap sends none, so its loads are audited as verified = false.")
            yield from proofs.receipt_problems(self._runs.successful)
            resumed = self._runs.sync("the run from the last STATE", state=last)
            if resumed.failure:
                raise SkipTest(resumed.failure)
            yield from (f"In {resumed.label}: {problem}" for problem in proofs.receipt_problems(resumed))
        except ConnectorError as error:
            yield str(error)
        return "Each extract is opened, counted and closed."

    def _check_secrets(self) -> Check:
        secrets = self._runs.secrets
        unsearchable = f"Too short or too common to search for: {', '.join(secrets.unsearchable)}."
        if not secrets.settings:
            raise SkipTest(unsearchable if secrets.unsearchable else "The config holds no secret.")
        if not self._runs.first.killed:
            self._runs.sync("a run at debug level", LOGLEVEL="DEBUG")
        wrong = self._runs.with_wrong_credentials()
        if wrong and not wrong.failure and self._runs.counts and not row_counts(wrong):
            yield "With wrong credentials the tap sends no row and exits with 0, as for an empty source. Exit non-zero."
        for (setting, where), label in self._runs.leaks.items():
            yield f"The value of {setting} shows in the {where} of {label}."
        return f"Never shown: {', '.join(secrets.settings)}. {unsearchable if secrets.unsearchable else ''}"

    def _losses(self, earlier: RowDigests, checkpoint: Checkpoint, label: str) -> Generator[str, None, list[str]]:
        """Resume from a checkpoint of `earlier`. Yield each loss, and return the streams that differ on every run."""
        rows, run, unstable = self._runs.rows, self._runs.sync(label, state=checkpoint.state), []
        if run.failure:
            yield run.failure
            return []
        for stream, lost in rows.lost(earlier, checkpoint, RowDigests(run)):
            # A row that a run with no state does not send either has left the source, or differs each time.
            if gone := lost & rows.known_in(self._runs.second_rows, stream):
                yield f"Stream {stream!r}: {label} loses {gone.total():,} row(s) not yet kept."
            else:
                unstable.append(stream)
        shutil.rmtree(run.folder)
        return unstable


def _emptied(run: Run, streams: Sequence[str], counts: Counter[str]) -> Iterator[str]:
    if run.failure:
        yield run.failure
    else:
        yield from (f"Stream {stream!r} sent no rows in {run.label}." for stream in streams if not counts[stream])
