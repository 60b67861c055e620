"""A Jupyter client at the level of messages. It frames them with Jupyter Server's own code."""

import json
import uuid
from contextlib import asynccontextmanager

import aiohttp
from jupyter_client.jsonutil import json_default
from jupyter_server.services.kernels.connection import base as stock

V1 = "v1.kernel.websocket.jupyter.org"
PARTS = ("header", "parent_header", "metadata", "content")


def request(kind, content, channel="shell", **header):
    identity = {"msg_id": uuid.uuid4().hex, "msg_type": kind, "session": "test", "username": "test"}
    header = {**identity, "date": "2026-01-01T00:00:00.000001Z", "version": "5.3", **header}
    return {"header": header, "parent_header": {}, "metadata": {}, "content": content, "channel": channel}


def cell(code, **options):
    defaults = {"silent": False, "store_history": True, "user_expressions": {}, "allow_stdin": False}
    return {"code": code, **defaults, "stop_on_error": True, **options}


class Exchange(list):
    """The messages whose parent is one request."""

    def of(self, kind):
        return [message["content"] for message in self if message["header"]["msg_type"] == kind]

    @property
    def reply(self):
        [reply] = (message for message in self if message["channel"] in ("shell", "control"))
        return reply["content"]

    @property
    def value(self):
        [result] = self.of("execute_result")
        return result["data"]["text/plain"]

    def printed(self, name="stdout"):
        return "".join(stream["text"] for stream in self.of("stream") if stream["name"] == name)

    @property
    def is_idle(self):
        return {"execution_state": "idle"} in self.of("status")


class Channels:
    def __init__(self, socket):
        self.socket, self.received = socket, []

    async def send(self, kind, content=None, channel="shell", buffers=(), **header):
        message = request(kind, content or {}, channel, **header)
        if self.socket.protocol == V1:
            parts = [json.dumps(message[name]).encode() for name in PARTS]
            await self.socket.send_bytes(stock.serialize_msg_to_ws_v1([*parts, *buffers], channel))
        elif buffers:
            await self.socket.send_bytes(stock.serialize_binary_message({**message, "buffers": buffers}))
        else:
            await self.socket.send_json(message)
        return message["header"]["msg_id"]

    async def receive(self):
        frame = await self.socket.receive()
        if self.socket.protocol == V1:
            assert frame.type is aiohttp.WSMsgType.BINARY, frame
            channel, parts = stock.deserialize_msg_from_ws_v1(frame.data)
            fields = dict(zip(PARTS, map(json.loads, parts[:4]), strict=True))
            message = {**fields, "channel": channel, "buffers": parts[4:]}
        elif frame.type is aiohttp.WSMsgType.BINARY:
            message = stock.deserialize_binary_message(frame.data)
            message = json.loads(json.dumps({**message, "buffers": []}, default=json_default)) | {
                "buffers": message["buffers"]
            }
        else:
            assert frame.type is aiohttp.WSMsgType.TEXT, frame
            message = frame.json()
        self.received.append(message)
        return message

    def children(self, request_id):
        return Exchange(m for m in self.received if m["parent_header"].get("msg_id") == request_id)

    async def until(self, check):
        """The first message that passes, whether it has come already or not."""
        message = next(filter(check, self.received), None)
        while message is None or not check(message):
            message = await self.receive()
        return message

    async def child(self, request_id, kind):
        return await self.until(
            lambda m: (m["parent_header"].get("msg_id"), m["header"]["msg_type"]) == (request_id, kind)
        )

    async def state(self, state):
        await self.until(lambda message: message["content"] == {"execution_state": state})

    async def finish(self, request_id, has_reply=True):
        def own(message):
            return message["parent_header"].get("msg_id") == request_id

        await self.until(lambda message: own(message) and Exchange([message]).is_idle)
        if has_reply:
            await self.until(lambda message: own(message) and message["channel"] in ("shell", "control"))
        return self.children(request_id)

    async def ask(self, kind, content=None, channel="shell", **header):
        return await self.finish(await self.send(kind, content, channel, **header))

    async def submit(self, code, **options):
        return await self.send("execute_request", cell(code, **options))

    async def begin(self, code, **options):
        """Start a cell, and return once its code is running."""
        request_id = await self.submit(f"print('begun')\n{code}", **options)
        await self.child(request_id, "stream")
        return request_id

    async def run(self, code, **options):
        return await self.finish(await self.submit(code, **options))


@asynccontextmanager
async def channels(api, kernel_id, prefix="", client=None, v1=False, **options):
    query = f"?session_id={client}" if client else ""
    url = api.url(f"{prefix}/api/kernels/{kernel_id}/channels{query}")
    async with api.http.ws_connect(url, protocols=[V1] * v1, max_msg_size=0, **options) as socket:
        yield Channels(socket)
