"""The page's routes.

The token travels in a header that the page's own script sets, and never in a cookie. A browser therefore adds
it to no request that another site makes, and gives it to no other port of this machine.
"""

import hmac
import re
import threading
import uuid
from datetime import UTC, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

from flask import Flask, Response, render_template, request
from flask.typing import ResponseReturnValue
from markupsafe import Markup
from werkzeug.exceptions import HTTPException

from lakehouse_cli.jobs.run_store import RunStore
from lakehouse_cli.jobs.service_state import job_plans
from lakehouse_cli.output import ago, count, span
from lakehouse_cli.page.board import PLOTTED_RUNS, BoardReader
from lakehouse_cli.page.cards import card_of
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.tables.plain_words import plain_cause, plain_changes, plain_effect, plain_state
from lakehouse_kit import describe

LISTED_RUNS = 15
_MAX_AGE_OF_RUN = 60  # seconds. The run that was clicked is in the board that the page shows
_TEXT = {"Content-Type": "text/plain; charset=utf-8"}
_NO_SUCH_JOB = ("meltano.yml has no such job.", 404, _TEXT)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def create_app(context: CliContext, token: str) -> Flask:
    app = Flask(__name__)
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    zone = context.settings.zone
    app.jinja_env.filters |= {"ago": ago, "span": span, "count": count, "number": "{:,}".format}
    app.jinja_env.filters |= {"local": partial(_local, zone), "since": _since, "breakable": _breakable}
    app.jinja_env.filters |= {one.__name__: one for one in (plain_cause, plain_changes, plain_effect, plain_state)}
    app.jinja_env.globals |= {"zone": zone.key, "plotted_runs": PLOTTED_RUNS}
    jobs = {name: RunStore(context.project, name) for name in context.job_names()}
    reader = BoardReader(context, jobs)
    starting = threading.Lock()

    @app.before_request
    def authenticate() -> ResponseReturnValue | None:
        if request.endpoint == "static":
            return None
        given = request.headers.get("Authorization", "")
        if not hmac.compare_digest(given.encode(), f"Bearer {token}".encode()):
            # The frame holds no data. Its script asks for the token, and then for the rest.
            return render_template("frame.html"), 401, {"WWW-Authenticate": "Bearer"}
        if request.headers.get("Sec-Fetch-Site", "same-origin") not in ("same-origin", "none"):
            return "Requests from other sites are refused.", 403, _TEXT
        return None

    @app.after_request
    def protect(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(Exception)
    def explain(error: Exception) -> ResponseReturnValue:
        if isinstance(error, HTTPException):
            return error.name, error.code or 500, _TEXT
        return f"The server had an error: {describe(error)}", 503, _TEXT

    @app.get("/")
    def board() -> ResponseReturnValue:
        board = reader.current(request.args.get("max_age", 0, type=int))
        cards = [card_of(context.project.job(name), store, board, context.settings) for name, store in jobs.items()]
        plans = job_plans(context.project) if jobs else {}
        table, status = request.args.get("table"), request.args.get("result")
        page = min(max(request.args.get("page", 0, type=int), 0), 10**9)
        entries = []
        if board.runs:  # one more than is shown tells whether there are older ones
            tables = [table] if table else None
            entries = board.runs.entries(LISTED_RUNS + 1, skip=page * LISTED_RUNS, tables=tables, status=status)
        history = {"entries": entries[:LISTED_RUNS], "has_older": len(entries) > LISTED_RUNS}
        history |= {"table": table, "result": status, "page": page}
        return render_template("board.html", board=board, cards=cards, plans=plans, history=history)

    @app.get("/run")
    def run() -> ResponseReturnValue:
        runs = reader.current(_MAX_AGE_OF_RUN).runs
        if not (entries := runs.run(request.args.get("id", "")) if runs else []):
            return "That run is no longer on record.", 404, _TEXT
        return render_template("run.html", entries=entries)

    @app.post("/jobs/<path:name>/runs")
    def start(name: str) -> ResponseReturnValue:
        if name not in jobs:
            return _NO_SUCH_JOB
        with starting:
            if jobs[name].is_running:
                return "That job is already running.", 409, _TEXT
            run_id = str(uuid.uuid4())
            process = jobs[name].start(run_id, full_refresh=request.args.get("full_refresh") == "true")
            threading.Thread(target=process.wait, daemon=True).start()
        return {"run_id": run_id}, 202

    @app.post("/jobs/<path:name>/runs/<run_id>/stop")
    def stop(name: str, run_id: str) -> ResponseReturnValue:
        if name not in jobs:
            return _NO_SUCH_JOB
        return ({"run_id": run_id}, 202) if jobs[name].stop(run_id) else ("That run has already ended.", 409, _TEXT)

    return app


def _breakable(name: str) -> Markup:
    """Let a long name wrap after a dot or an underscore, and not inside a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[._])", name))


def _local(zone: ZoneInfo, time: datetime, *, seconds: bool = False) -> str:
    local = time.astimezone(zone)
    year = f" {local.year}" * (abs(local - datetime.now(UTC)) > timedelta(days=300))
    return f"{local.day} {local:%b}{year}, {local:%H:%M}" + f":{local:%S}" * seconds


def _since(time: datetime) -> str:
    """Format the time that has passed as a stopwatch does."""
    seconds = max(0, int((datetime.now(UTC) - time).total_seconds()))
    if seconds >= 7200:
        return span(seconds)
    return f"{seconds // 60} min " * (seconds >= 60) + f"{seconds % 60} s"
