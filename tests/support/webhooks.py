"""A webhook on a loopback origin."""

import json

from tests.support.client import eventually


class Hook:
    PATH = "/hooks/a-credential"

    def __init__(self, server):
        self.server, self.status, self.alerts = server, 204, []
        server.pages[self.PATH] = self._receive

    def _receive(self, request):
        status = self.status
        self.alerts.append(json.loads(request.body))
        request.reply(b"", status, Location="/elsewhere")

    def rule(self, *types):
        return {"on": types, "url": self.server.url + self.PATH}

    async def has(self, count):
        await eventually(lambda: len(self.alerts) >= count)
        return self.alerts.copy()
