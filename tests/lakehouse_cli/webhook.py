"""A webhook that takes Apprise's JSON."""

import json

from lakehouse_sandbox.server import Reply


class Webhook:
    def __init__(self, host, path="hook"):
        self.messages, self.status, self._taken = [], 200, 0
        self.url = f"{host(self).replace('http', 'json')}/{path}"

    def __call__(self, request):
        if self.status == 200:
            self.messages.append(json.loads(request.body))
        return Reply({"path": request.path}, self.status)

    @property
    def titles(self):
        return [message["title"] for message in self.messages]

    def news(self):
        """The titles that have come since the last call."""
        new, self._taken = self.titles[self._taken :], len(self.messages)
        return new

    @property
    def last(self):
        """The fields of the last message."""
        return dict(line.split(": ", 1) for line in self.messages[-1]["message"].splitlines())
