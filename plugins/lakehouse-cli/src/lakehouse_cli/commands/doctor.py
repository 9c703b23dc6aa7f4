"""`lakehouse doctor`."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import click
import msgspec

from lakehouse_cli import output
from lakehouse_cli.commands.options import context_options, json_option, timeout_option
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.meltano_project import Project, known
from lakehouse_cli.sources import ad_hoc
from lakehouse_cli.tables.history import History
from lakehouse_kit.config.private_files import private_folder
from lakehouse_kit.errors import describe
from target_lakehouse_delta.public import Lakehouse, TargetSettings, reaching_the_lakehouse, table_name

PROBES = "Files/_lakehouse/doctor"


class Finding(msgspec.Struct, frozen=True):
    subject: str
    problems: list[str]
    remark: str | None = None


Check = Callable[[], Finding]


@click.command("doctor")
@click.argument("extractors", nargs=-1)
@timeout_option
@json_option
@context_options
def command(extractors: tuple[str, ...], timeout: float, as_json: bool) -> None:
    """Check the project, every source and the lakehouse, and report all that is wrong.

    EXTRACTORS default to all in meltano.yml.
    """
    context = CliContext.current()
    with private_folder() as scratch, ThreadPoolExecutor(8) as pool:
        # Meltano's code is read from one thread. Only the waiting for sources and stores goes side by side.
        planned = [(subject, _plan(subject, plan)) for subject, plan in _plans(context, extractors, scratch, timeout)]
        findings = list(pool.map(lambda item: _attempt(*item), planned))
    problems = sum(len(finding.problems) for finding in findings)
    if as_json:
        output.print_json({"ok": not problems, "checks": findings})
    else:
        rows = [
            [finding.subject, output.state("failed" if finding.problems else "ok"), text]
            for finding in findings
            for text in finding.problems or [finding.remark or ""]
        ]
        output.print_table(["Check", "Result", ""], rows)
        output.echo()
        output.echo(f"{output.count(problems, 'problem')} found." if problems else "No problem found.")
    if problems:
        sys.exit(1)


def _plans(
    context: CliContext, extractors: tuple[str, ...], scratch: Path, seconds: float
) -> Iterator[tuple[str, Callable[[str], Check]]]:
    if context.has_project:
        project = context.project
        yield "meltano.yml", partial(_plan_project, context)
        for name in extractors or project.extractors:
            yield known(name, project.extractors, "extractor"), partial(_plan_source, project, scratch, seconds)
    if context.has_uri or not (context.has_project and context.project.loaders):
        yield "lakehouse", lambda subject: partial(_check_lakehouse, subject, context.target_settings())
    else:
        for name in context.project.loaders:
            yield name, lambda loader: partial(_check_lakehouse, loader, context.target_settings(loader))


def _plan(subject: str, plan: Callable[[str], Check]) -> Check:
    try:
        return plan(subject)
    except Exception as error:
        return partial(Finding, subject, [describe(error)])


def _attempt(subject: str, check: Check) -> Finding:
    try:
        return check()
    except Exception as error:
        return Finding(subject, [describe(error)])


def _plan_project(context: CliContext, subject: str) -> Check:
    project = context.project
    problems = [
        f"Job {job!r} names {step!r}, which is no plugin. Correct its tasks."
        for job in project.job_names
        for step in project.unknown_steps(job)
    ]
    try:
        _ = context.loader
    except Exception as error:
        problems.append(describe(error))
    return partial(Finding, subject, problems, output.count(len(project.job_names), "job"))


def _plan_source(project: Project, scratch: Path, seconds: float, name: str) -> Check:
    # With the catalog, our taps test only what is selected, and ask for no deselected column.
    discover = project.is_ours(name) and project.has_catalog_rules(name)
    trial = ad_hoc.Trial(project, name, scratch, seconds, discover=discover)
    # Taps on the SDK have --test. Discovery is the nearest thing that the others have.
    option = "--test" if {"about", "test"} & set(project.capabilities(name)) else "--discover"

    def check() -> Finding:
        with trial.start(option) as tap:
            for _ in tap.output:
                pass
            return Finding(name, tap.problems(), "the source answers")

    return check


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
            if (table := lakehouse.open(name)) and (damage := lakehouse.damage(name, table)):
                problems.append(damage)
            readable.append(name)
        except Exception as error:
            problems.append(f"Table {name} cannot be opened: {describe(error)}")
    with suppress(Exception):  # an audit log that cannot be read is among the problems already
        readable = list(filter(History(lakehouse).has_loaded, readable))
    problems += lakehouse.fabric_problems(readable)
    return Finding(subject, problems, f"{output.count(len(names), 'table')} in {lakehouse.uri}")
