"""Decides what to refresh, and does it in order: the SQL endpoint, and then the semantic models, which may read it."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import msgspec
from filelock import FileLock, Timeout

from lakehouse_cli.output import count
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.refresh_settings import RefreshSettings
from lakehouse_cli.project.settings import select_tables
from lakehouse_cli.refresh.api import Api
from lakehouse_cli.refresh.changes import Changes, RefreshState, last_changes
from lakehouse_cli.refresh.semantic_models import refresh_semantic_model
from lakehouse_cli.refresh.sql_endpoint import refresh_sql_endpoint
from lakehouse_cli.tables.history import History
from lakehouse_kit import ConnectorError, ErrorKind, FixedToken, TokenCache, describe, in_background
from target_lakehouse_delta.public import Lakehouse

_FABRIC_SCOPE = "https://api.fabric.microsoft.com/.default"
_POWER_BI_SCOPE = "https://analysis.windows.net/powerbi/api/.default"
_SIGN_IN_HTTP = {"connection_timeout": 30, "read_timeout": 30, "retry_total": 3}
_RECENT_ENTRIES = 10_000
_ENDPOINT, _MODEL = "SQL endpoint", "semantic model"
_UNCHANGED = "No table has changed."


class Result(msgspec.Struct, frozen=True):
    type: str
    id: str
    state: Literal["succeeded", "failed", "skipped"]
    detail: str | None = None


def refresh(
    context: CliContext,
    patterns: Sequence[str] = (),
    *,
    only_changed: bool,
    after_runs: Collection[str] = (),
    with_models: bool = True,
) -> list[Result]:
    """Refresh for the tables that match, or else for all that the target wrote.

    An item that has never been refreshed from here is behind by the changes of `after_runs`, or without any, by all.
    """
    settings = RefreshSettings.parse(context.settings.refresh, with_secrets=False)
    deadline, lakehouse = time.monotonic() + settings.timeout_seconds, context.lakehouse()
    folder = context.project.folder
    folder.mkdir(parents=True, exist_ok=True)
    try:  # two jobs that end together then need one refresh, and not two
        lock = FileLock(folder / "refresh.lock").acquire(settings.timeout_seconds)
    except Timeout:
        cause = "Another refresh from this project had not ended at the timeout."
        raise ConnectorError(cause, "Run `lakehouse refresh` later.") from None
    with lock:
        history, state = History(lakehouse), RefreshState(folder / "refresh.json")
        tables = set(
            select_tables(history.tables, patterns) if patterns else filter(history.has_loaded, history.tables)
        )
        changes = last_changes(history.entries(_RECENT_ENTRIES), tables)
        for item_id in filter(None, (settings.sql_endpoint_id, *(model.id for model in settings.semantic_models))):
            if after_runs and not state.knows(item_id):
                state.save(item_id, {table: one for table, one in changes.items() if one.run_id not in after_runs})
        tokens = cache(partial(_token_cache, context, lakehouse))
        run, results = _Run(settings, tokens, deadline, state, changes, only_changed), []
        if endpoint_id := settings.sql_endpoint_id:
            audit_logs = tables.difference(history.data_tables)
            results.append(run.refresh_endpoint(endpoint_id, tables, audit_logs))
        if any(result.state == "failed" for result in results):
            return results + run.skip_models("The SQL endpoint may still have the old rows.")
        return results + (run.refresh_models() if with_models else run.skip_models("A stream of the run failed."))


def _token_cache(context: CliContext, lakehouse: Lakehouse, scope: str) -> TokenCache:
    if auth := RefreshSettings.parse(context.settings.refresh).auth:
        return TokenCache(auth, scope, setting="refresh.auth", **_SIGN_IN_HTTP)
    of_loader = lakehouse.store.sign_in
    if of_loader is None or isinstance(of_loader, FixedToken):  # that token is for storage only
        cause = "The loader has no Entra ID sign-in that the refresh could share."
        raise ConnectorError(cause, "Set refresh.auth.", kind=ErrorKind.CONFIGURATION)
    return TokenCache(of_loader, scope, setting="storage_options", **_SIGN_IN_HTTP)


@dataclass(frozen=True)
class _Run:
    settings: RefreshSettings
    tokens: Callable[[str], TokenCache]  # by scope
    deadline: float
    state: RefreshState
    changes: Changes
    only_changed: bool

    def refresh_endpoint(self, endpoint_id: str, tables: set[str], audit_logs: set[str]) -> Result:
        """Each run changes the audit log. It is refreshed along with other tables, and never for its own sake."""
        if self.only_changed:
            changed = self.state.unseen(endpoint_id, self.changes)
            tables = changed and changed | audit_logs
        if not tables:
            return Result(_ENDPOINT, endpoint_id, "skipped", _UNCHANGED)
        api = Api(self.settings.fabric_url, self.tokens(_FABRIC_SCOPE), self.deadline)
        work = partial(refresh_sql_endpoint, api, self.settings.workspace_id, endpoint_id, tables)
        then = ", and so no semantic model was" if self.settings.semantic_models else ""
        return self._result(_ENDPOINT, endpoint_id, work, count(len(tables), "table"), then)

    def refresh_models(self) -> list[Result]:
        """Refresh them side by side, so that one which fails or hangs holds up no other."""
        models = self.settings.semantic_models
        due = [model for model in models if not self.only_changed or self.state.unseen(model.id, self.changes)]
        apis = (Api(self.settings.power_bi_url, self.tokens(_POWER_BI_SCOPE), self.deadline) for _ in due)
        running = {
            model: in_background(partial(refresh_semantic_model, api, model))
            for model, api in zip(due, apis, strict=True)
        }
        return [
            self._result(_MODEL, model.id, running[model].result)
            if model in running
            else Result(_MODEL, model.id, "skipped", _UNCHANGED)
            for model in models
        ]

    def skip_models(self, reason: str) -> list[Result]:
        return [Result(_MODEL, model.id, "skipped", reason) for model in self.settings.semantic_models]

    def _result(
        self, kind: str, item_id: str, finish: Callable[[], None], detail: str | None = None, then: str = ""
    ) -> Result:
        try:
            finish()
        except Exception as error:
            return Result(kind, item_id, "failed", f"The {kind} {item_id} was not refreshed{then}: {describe(error)}")
        self.state.save(item_id, self.changes)
        return Result(kind, item_id, "succeeded", detail)
