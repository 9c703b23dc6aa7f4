"""The page's routes.

The token travels in a header that the page's own script sets, and never in a cookie. A browser therefore adds
it to no request that another site makes, and gives it to no other port of this machine.
"""

import hmac
import threading
import uuid

from flask import Flask, Response, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from lakehouse_cli.jobs.run_store import RunStore
from lakehouse_cli.output import ago, count, span
from lakehouse_cli.page.board import BoardReader
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.tables.audit_entries import label_of
from lakehouse_kit import describe

_TEXT = {"Content-Type": "text/plain; charset=utf-8"}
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
    app.jinja_env.filters |= {"ago": ago, "span": span, "count": count, "number": "{:,}".format, "label": label_of}
    reader = BoardReader(context.lakehouse(create=True), context)
    jobs = {name: RunStore(context.project, name) for name in context.job_names()}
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
        return f"The lakehouse cannot be read just now: {describe(error)}", 503, _TEXT

    @app.get("/")
    def board() -> ResponseReturnValue:
        return render_template("board.html", board=reader.current())

    @app.get("/jobs")
    def job_cards() -> ResponseReturnValue:
        return render_template("jobs.html", jobs={name: runs.read() for name, runs in jobs.items()})

    @app.post("/jobs/<path:name>/runs")
    def start(name: str) -> ResponseReturnValue:
        if name not in jobs:
            return "meltano.yml has no such job.", 404, _TEXT
        with starting:
            if jobs[name].is_running:
                return "That job is already running.", 409, _TEXT
            run_id = str(uuid.uuid4())
            threading.Thread(target=jobs[name].start(run_id).wait, daemon=True).start()
        return {"run_id": run_id}, 202

    return app
