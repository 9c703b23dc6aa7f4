"""APIs that page in each of the ways that the tap knows."""

import threading
from email.message import Message

from lakehouse_sandbox.server import Reply, Request
from tap_rest_paginated import Response

PAGINATION = {
    "next_url": {"type": "next_url", "next_path": "$.next"},
    "link_header": {"type": "link_header"},
    "offset": {"type": "offset", "offset_param": "offset", "limit_param": "limit", "page_size": 500},
    "page": {"type": "page", "page_param": "page", "start": 1, "size_param": "per_page", "page_size": 500},
    "cursor": {"type": "cursor", "cursor_path": "$.next_cursor", "cursor_param": "cursor"},
}


def items(count, first=1):
    return [{"id": number, "name": f"item {number}"} for number in range(first, first + count)]


class Api:
    """Serves `rows`, at most `cap` to a page whatever is asked for. `before` may answer in its place."""

    def __init__(self, style, rows, cap=10, total=True, before=None):
        self.style, self.rows, self.cap, self.total, self.before = style, rows, cap, total, before
        self.requests = []

    def stream(self, **settings):
        return {"pagination": PAGINATION[self.style], **settings}

    def __call__(self, request):
        self.requests.append(request)
        return (self.before and self.before(self, request)) or self.page(request)

    def page(self, request):
        params = request.params
        if self.style == "cursor":
            start = next((at for at, row in enumerate(self.rows) if row["id"] > int(params.get("cursor", 0))), 0)
        else:
            start = (int(params["page"]) - 1) * self.cap if self.style == "page" else int(params.get("offset", 0))
        rows = self.rows[start : start + self.cap]
        body, headers = {"results": rows} | ({"count": len(self.rows)} if self.total else {}), {}
        here = request.origin + request.path
        link = f"{here}?offset={start + self.cap}" if start + self.cap < len(self.rows) else None
        if self.style == "next_url":
            body["next"] = link
        elif self.style == "link_header" and link:
            headers["Link"] = f'<{here}>; rel="first", <{link}>; rel="next"'
        elif self.style == "cursor":
            body["next_cursor"] = link and str(rows[-1]["id"])
        return Reply(body, headers=headers)


class Direct:
    """An `Api` as a source for the tap's own classes, with no server. It fetches expected pages last first."""

    def __init__(self, api):
        self.api, self.early = api, {}

    def get(self, call, retry=True):
        if call in self.early:
            return self.early.pop(call)
        headers = Message()
        headers["Host"] = "api"
        reply = self.api(Request("GET", call.url.removeprefix("http://api"), headers, b""))
        assert len(self.api.requests) < 3000
        return Response(call, call.url, headers=reply.headers, body=reply.body)

    def prefetch(self, calls):
        self.early = {call: self.get(call) for call in reversed(calls)}


def scripted(*replies):
    """Gives these replies in turn, and the last one for ever. A body stands for a reply with status 200."""

    def app(request):
        app.requests.append(request)
        reply = replies[min(len(app.requests), len(replies)) - 1]
        reply = reply(request) if callable(reply) else reply
        return reply if isinstance(reply, Reply) else Reply(reply)

    app.requests = []
    return app


def routed(apps):
    """One server for several streams: the first part of the path names the app."""
    return lambda request: apps[request.path.split("/")[1]](request)


def run_streams(tap, cases, **settings):
    """One run for many cases, each `name: (app, stream settings)`."""
    streams = [{"name": name, **stream} for name, (_, stream) in cases.items()]
    return tap.run(routed({name: app for name, (app, _) in cases.items()}), streams=streams, **settings)


def outcomes(tap, cases, **settings):
    """One run for many cases, each `(app, stream settings)`. Returns what came of each."""
    named = {f"case{number}": case for number, case in enumerate(cases)}
    result = run_streams(tap, named, **settings)
    found = [outcome(result, name) for name in named]
    assert "Traceback" not in result.log
    assert bool(result.code) == any(isinstance(one, str) for one in found), result.log
    return found


def says(error, *words):
    return isinstance(error, str) and all(word in error for word in words)


def records_of(result, stream):
    return [one["record"] for one in result.messages if one["type"] == "RECORD" and one["stream"] == stream]


def outcome(result, stream):
    """The records of a stream that succeeded, or else its error."""
    receipt = result.receipt(stream)
    return receipt["error"] if receipt["status"] == "failed" else records_of(result, stream)


class Crowd:
    """Counts the requests that `app` has at once. From the numbered one on, it holds them until `size` have met."""

    def __init__(self, app, size, start=2):
        self.app, self.size, self.start = app, size, start
        self.count = self.now = self.most = 0
        self._lock, self._met = threading.Lock(), threading.Event()

    def __call__(self, request):
        with self._lock:
            self.count, self.now = self.count + 1, self.now + 1
            self.most, is_held = max(self.most, self.now), self.count >= self.start
            if self.now >= self.size:
                self._met.set()
        if is_held and not self._met.wait(20):
            self._met.set()
        try:
            return self.app(request)
        finally:
            with self._lock:
                self.now -= 1


def from_request(number, reply):
    """A `before` that answers with `reply` from the numbered request on."""
    return lambda api, _: reply if len(api.requests) >= number else None
