"""Makes the runs of the tap that the checks share. Each is searched for secrets as it ends."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import SkipTest

from msgspec.structs import replace

from lakehouse_kit.config.credentials import texts
from lakehouse_kit.conformance import catalogs
from lakehouse_kit.conformance.messages import Row, only, row_counts
from lakehouse_kit.conformance.program import Program, Run
from lakehouse_kit.conformance.resuming import RowDigests
from lakehouse_kit.conformance.secrets import Secrets
from lakehouse_kit.definitions import leaves
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.protocol.messages import json_text
from lakehouse_kit.protocol.schema_inference import decode_json

_SIGN_IN_SECONDS = 20


@dataclass
class Runs:
    """Makes each shared run when a check first needs it."""

    program: Program
    config: dict[str, Any] = field(repr=False)
    given_catalog: catalogs.Catalog | None
    catalog_option: str
    named_secrets: Collection[str]
    allow_change_log: bool
    #: The first run that showed each setting, by the setting and "log" or "output".
    leaks: dict[tuple[str, str], str] = field(default_factory=dict)

    @cached_property
    def about(self) -> dict[str, Any]:
        run = self.program.run("--about", {}, "--about", "--format", "json")
        with suppress(ValueError, TypeError):
            return {} if run.killed else dict(decode_json(run.output.read_bytes()))
        return {}

    @cached_property
    def secrets(self) -> Secrets:
        declared = set(self.named_secrets)
        with suppress(KeyError, TypeError, AttributeError):  # another tap's --about may have any shape
            schema = self.about["settings"]
            settings = [*schema["properties"].items(), *leaves(schema).items()]
            declared |= {name for name, setting in settings if setting.get("secret")}
        return Secrets(self.config, declared)

    @cached_property
    def discovered(self) -> catalogs.Catalog | str:
        """The catalog, or why there is none."""
        run = self._searched(self.program.run("--discover", {"--config": self.config}, "--discover"))
        try:
            return run.failure or catalogs.checked(decode_json(run.output.read_bytes()))
        except ValueError as error:
            return f"--discover prints no Singer catalog ({error})."

    @cached_property
    def catalog(self) -> catalogs.Catalog | None:
        catalog = self.given_catalog
        if catalog is None and not isinstance(self.discovered, str):
            catalog = catalogs.checked(self.discovered)
            catalogs.select_all(catalog, needs_method=not self.config.get("default_replication_method"))
        has_log = "LOG_BASED" in dict(texts(self.config)).values() or (catalog and catalogs.reads_change_log(catalog))
        if has_log and not self.allow_change_log:
            raise ConnectorError(
                "A stream is LOG_BASED, so the checks would move its replication slot, and another reader of that "
                "slot would lose changes.",
                "Give the tap a slot of its own, and pass --allow-change-log.",
            )
        return catalog

    @cached_property
    def first(self) -> Run:
        return self.sync("the first run")

    @cached_property
    def counts(self) -> Counter[str]:
        """The first run's rows, if it succeeded."""
        return Counter() if self.first.failure else row_counts(self.first)

    @property
    def successful(self) -> Run:
        if not self.counts:
            raise SkipTest("It needs a run that succeeds, with rows.")
        return self.first

    @cached_property
    def rows(self) -> RowDigests:
        return RowDigests(self.successful)

    @cached_property
    def second_rows(self) -> RowDigests:
        return RowDigests(self.sync("a second run with no state"))

    def sync(self, label: str, catalog: catalogs.Catalog | None = None, state: object = None, **env: str) -> Run:
        return self._searched(self.program.run(label, self._documents(catalog, state), **env))

    def stopped(self) -> Run:
        return self._searched(self.program.terminate("the run that got SIGTERM", self._documents(), self.successful))

    def with_wrong_credentials(self) -> Run | None:
        if (config := self.secrets.mistyped()) == self.config:
            return None
        impatient = replace(self.program, timeout=min(self.program.timeout, _SIGN_IN_SECONDS + 2 * self.first.seconds))
        return self._searched(impatient.run("a run with wrong credentials", self._documents() | {"--config": config}))

    def _documents(self, catalog: catalogs.Catalog | None = None, state: object = None) -> dict[str, object]:
        documents = {self.catalog_option: catalog or self.catalog, "--state": state}
        return {"--config": self.config} | {name: value for name, value in documents.items() if value is not None}

    def _searched(self, run: Run) -> Run:
        if self.secrets.settings:
            for where, lines in (("log", _lines(run.log)), ("output", _lines(run.output)), ("output", _rows(run))):
                for setting in sorted(self.secrets.found_in(lines)):
                    self.leaks.setdefault((setting, where), run.label)
        return run


def _lines(path: Path) -> Iterator[str]:
    """Yield many whole lines at a time."""
    with path.open(encoding="utf-8", errors="replace") as file:
        while text := file.read(1 << 20):
            yield text + file.readline()


def _rows(run: Run) -> Iterator[str]:
    """Yield the rows, since those of BATCH files are not in the output. A killed tap may have sent millions."""
    return (json_text(row.record) for row in (() if run.killed else only(Row, run)))
