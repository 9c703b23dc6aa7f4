"""`lakehouse doctor` checks the project, its sources and its lakehouses."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import click
import msgspec

from lakehouse_cli.commands.options import report_options, timeout_option
from lakehouse_cli.new_project.connectors import TAPS
from lakehouse_cli.output import count, print_checks, print_json
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.meltano_project import Project, known
from lakehouse_cli.project.refresh_settings import RefreshSettings
from lakehouse_cli.receipts import launcher
from lakehouse_cli.sources.ad_hoc import AdHocTap
from lakehouse_cli.tables.history import History
from lakehouse_kit import ConnectorError, describe, private_folder
from lakehouse_kit.config.credentials import texts
from lakehouse_kit.config.secret_references import has_references
from target_lakehouse_delta.public import Lakehouse, TargetSettings, find_damage, reaching_the_lakehouse, table_name

PROBES = "Files/_lakehouse/doctor"


class Finding(msgspec.Struct, frozen=True):
    subject: str
    problems: list[str]
    remark: str | None = None
    warnings: list[str] = []


class Extractor(NamedTuple):
    tap: AdHocTap
    problems: list[str]  # of its discovery
    is_wrapped: bool  # Meltano runs it under with-receipts


Subject = Extractor | TargetSettings | Finding
T = TypeVar("T")


@click.command("doctor")
@click.argument("extractors", nargs=-1)
@timeout_option
@report_options
def command(extractors: tuple[str, ...], timeout: float, as_json: bool) -> None:
    """Check the project, every source and the lakehouse, and report all that is wrong.

    EXTRACTORS default to all in meltano.yml, except for connectors that have no settings and no job.
    """
    context = CliContext()
    with private_folder() as scratch, ThreadPoolExecutor(8) as pool:
        subjects: dict[str, Subject] = {}
        if context.has_project:
            project = context.project
            sources = extractors or [name for name in project.extractors if not _is_unused(project, name)]
            subjects["meltano.yml"] = _attempt("meltano.yml", _check_project, context, bool(sources))
            for name in sources:
                known(name, project.extractors, "extractor")
                subjects[name] = _attempt(name, _prepare_tap, project, name, scratch, timeout)
        loaders = context.project.loaders if context.has_project and not context.has_uri else []
        lakehouses = {name: _attempt(name, context.target_settings, name) for name in loaders}
        subjects |= _each_once(lakehouses) or {"lakehouse": _attempt("lakehouse", context.target_settings)}
        # Meltano's code has run in one thread. Only the waiting for sources and stores is concurrent.
        findings = list(pool.map(lambda name: _attempt(name, _check, name, subjects[name]), subjects))
    problems = sum(len(finding.problems) for finding in findings)
    if as_json:
        print_json({"ok": not problems, "checks": findings})
    else:
        results = []
        for one in findings:
            results.append((one.subject, "failed" if one.problems else "ok", one.problems or [one.remark or ""]))
            results.append((one.subject, "warning", one.warnings))
        summary = f"{count(problems, 'problem')} found." if problems else "No problem found."
        warnings = sum(len(finding.warnings) for finding in findings)
        print_checks(results, summary + f" {count(warnings, 'warning')}." * bool(warnings))
    if problems:
        sys.exit(1)


def _attempt(name: str, call: Callable[..., T], *arguments: object) -> T | Finding:
    """Return the result, or the error as a finding, so that one failure hides no other."""
    try:
        return call(*arguments)
    except Exception as error:
        return Finding(name, [describe(error)])


def _check(name: str, subject: Subject) -> Finding:
    if isinstance(subject, Extractor):
        return _check_extractor(name, subject)
    return subject if isinstance(subject, Finding) else _check_lakehouse(name, subject)


def _is_unused(project: Project, name: str) -> bool:
    """Whether the extractor is still as `lakehouse init` wrote it."""
    if name not in TAPS or any(load.extractor == name for job in project.job_names for load in project.job(job).loads):
        return False
    config = _attempt(name, project.config, name)
    return not isinstance(config, Finding) and not any(texts(config))


def _each_once(loaders: dict[str, TargetSettings | Finding]) -> dict[str, TargetSettings | Finding]:
    """A project may have a loader for each source, and to check a lakehouse is to open all its tables."""
    first: dict[bytes, str] = {}
    subjects = dict(loaders)
    for name, settings in loaders.items():
        if isinstance(settings, TargetSettings):
            other = first.setdefault(msgspec.json.encode([settings.uri, settings.storage_options]), name)
            if other != name:
                subjects[name] = Finding(name, [], f"its lakehouse is that of {other}")
    return subjects


def _check_project(context: CliContext, has_sources: bool) -> Finding:
    project = context.project
    problems = [
        f"Job {job!r} names {step!r}, which is no plugin. Correct its tasks."
        for job in project.job_names
        for step in project.unknown_steps(job)
    ]
    if isinstance(failure := _attempt("", _check_utility, context), Finding):
        problems += failure.problems
    hint = ", and no source yet. Add one with `lakehouse add-source URL`" * (not has_sources)
    return Finding("meltano.yml", problems, count(len(project.job_names), "job") + hint)


def _check_utility(context: CliContext) -> None:
    _ = context.loader
    if context.settings.refresh:
        RefreshSettings.parse(context.settings.refresh)


def _prepare_tap(project: Project, name: str, scratch: Path, seconds: float) -> Extractor | Finding:
    if fault := launcher.fault_of(project, name):
        return Finding(name, [fault])
    # With the catalog, a kit tap tests only what is selected, and asks for no deselected column.
    # The catalog also shows whether it is a kit tap, the only kind that can safely test its change log.
    needs_catalog = project.has_catalog_rules(name) or project.uses_change_log(name)
    discover = "about" in project.capabilities(name) and needs_catalog
    try:
        tap, problems = AdHocTap(project, name, scratch, seconds, discover=discover), []
    except ConnectorError as error:  # without a catalog, the tap can still say what it is
        tap, problems = AdHocTap(project, name, scratch, seconds, discover=False), [describe(error)]
    if has_references(project.config(name)) and not tap.sends_receipts():
        problems = ["It is not built on the kit, so it would send a keyvault:// reference as text. Use .env instead."]
    return Extractor(tap, problems, is_wrapped=launcher.launcher_of(project, name) is not None)


def _check_extractor(name: str, extractor: Extractor) -> Finding:
    try:
        problems = extractor.problems or extractor.tap.test()
    except ConnectorError as error:
        problems = [describe(error)]
    has_receipts = extractor.is_wrapped or extractor.tap.sends_receipts()
    warning = f"It sends no receipts, so a crash can leave a partial load. Run: {launcher.command_for(name)}"
    return Finding(name, problems, "the source answers", [] if has_receipts else [warning])


def _check_lakehouse(subject: str, settings: TargetSettings) -> Finding:
    with reaching_the_lakehouse():
        lakehouse = Lakehouse(settings)
        names = lakehouse.table_names()
    problems, readable = [], []
    try:
        probe = f"{PROBES}/{table_name(subject)}"
        lakehouse.files.put(probe, b"")
        lakehouse.delete([probe])
    except Exception as error:
        problems.append(f"Cannot write to the lakehouse ({describe(error)}). Check its space and permissions.")
    for name in names:
        try:
            if damage := find_damage(lakehouse.table(name)):
                problems.append(str(damage))
            readable.append(name)
        except Exception as error:
            problems.append(f"Table {name} cannot be opened: {describe(error)}")
    with suppress(Exception):  # an audit log that cannot be read is among the problems already
        readable = list(filter(History(lakehouse).has_loaded, readable))
    problems += lakehouse.fabric_problems(readable)
    return Finding(subject, problems, f"{count(len(names), 'table')} in {lakehouse.uri}")
