"""A plain HTTP client that shares no code with the server."""

import asyncio
import json
import time
from contextlib import asynccontextmanager
from typing import NamedTuple
from urllib.parse import quote

import aiohttp
from yarl import URL

from tests.support.server import TOKEN

SMALL = {"memory_mb": 512, "pids": 64, "disk_mb": 32}
SSE = {"Accept": "text/event-stream"}


class Response(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def refusal(self):
        return self.status, self.json["error"]["code"]

    @property
    def message(self):
        return self.json["error"]["message"]

    def expect(self, *statuses):
        assert self.status in statuses, self.body[:2000]
        return self.json if self.body else None


class Api:
    def __init__(self, http, server):
        self.http, self.server = http, server

    def url(self, path):
        return URL(self.server.url + path, encoded=True)

    async def request(self, method, path, body=None, **options):
        async with self.http.request(method, self.url(path), json=body, **options) as response:
            return Response(response.status, response.headers, await response.read())

    async def create(self, **body):
        return Box(self, (await self.request("POST", "/v1/sessions", body)).expect(200, 201))


@asynccontextmanager
async def connect(server, token=TOKEN):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=getattr(server, "trust", None) or True)
    # pytest has the time limit. The client's own would be tripped by a test that moves the clock.
    options = {"timeout": aiohttp.ClientTimeout(), "read_bufsize": 1 << 20}
    async with aiohttp.ClientSession(headers=headers, connector=connector, **options) as http:
        yield Api(http, server)


class Box:
    """One session."""

    def __init__(self, api, session):
        self.api, self.session, self.id = api, session, session["id"]
        self.path = f"/v1/sessions/{self.id}"

    async def request(self, method, path="", body=None, **options):
        return await self.api.request(method, self.path + path, body, **options)

    async def get(self, path=""):
        return (await self.request("GET", path)).expect(200)

    async def run(self, code, **fields):
        return (await self.request("POST", "/executions", {"code": code, **fields})).expect(200, 202)

    async def text(self, code, **fields):
        result = await self.run(code, **fields)
        assert result["status"] == "ok", result["text"]
        return result["text"].removesuffix("\n")

    async def begin(self, code, **fields):
        """Start a cell, and return once its code is running."""
        greeting = "echo begun" if fields.get("language") == "bash" else "print('begun')"
        execution = await self.run(f"{greeting}\n{code}", wait=False, **fields)
        path = f"/executions/{execution['id']}"

        async def has_begun():
            return (await self.get(path))["outputs"]

        await eventually(has_begun)
        return await self.get(path)

    async def wait(self, job):
        return await self.get(f"/{'commands' if 'argv' in job else 'executions'}/{job['id']}?wait=true")

    async def post(self, path, /, **body):
        return (await self.request("POST", path, body)).expect(200, 201)

    async def fork(self, **body):
        return Box(self.api, await self.post("/fork", **body))

    async def becomes(self, **fields):
        async def has_become():
            return fields.items() <= (await self.get()).items()

        await eventually(has_become)

    async def command(self, *argv, **fields):
        return (await self.request("POST", "/commands", {"argv": argv, **fields})).expect(200, 202)

    async def file(self, method, path, query="", **options):
        return await self.request(method, f"/files/{quote(path, safe='')}{query}", **options)

    async def upload(self, path, data):
        return (await self.file("PUT", path, data=data)).expect(200)

    async def download(self, path):
        response = await self.file("GET", path)
        assert response.status == 200, response.body
        return response.body

    async def events(self, after=0):
        events = []
        while after is not None:
            page = await self.get(f"/events?after={after}")
            events += page["items"]
            after = page["next"]
        return events

    def socket(self, after=0, **options):
        return self.api.http.ws_connect(self.api.url(f"{self.path}/events?after={after}"), **options)

    def stream(self, method, path, body=None, **headers):
        return self.api.http.request(method, self.api.url(self.path + path), json=body, headers=SSE | headers)


async def server_sent(response):
    assert response.status == 200, await response.text()
    async for line in response.content:
        if line.startswith(b"data: "):
            yield json.loads(line[6:])


async def until(socket, kind):
    """Events up to and including the next of this type."""
    events = [await socket.receive_json()]
    while events[-1]["type"] != kind:
        events.append(await socket.receive_json())
    return events


def printed(outputs_or_events, name="stdout"):
    outputs = (item.get("output", item) for item in outputs_or_events)
    return "".join(output["text"] for output in outputs if output.get("name") == name)


def ending(result):
    return result["status"], result["cause"], result["state_lost"]


async def eventually(check, within_s=60, every_s=0.05):
    """The limit only keeps a failure from hanging; it measures nothing."""
    deadline = time.perf_counter() + within_s
    while not (outcome := await found if asyncio.iscoroutine(found := check()) else found):
        assert time.perf_counter() < deadline, "it never happened"
        await asyncio.sleep(every_s)
    return outcome
