"""A judge whose name is never resolved holds up only its own project."""

import asyncio
import socket
import threading

from aiohttp import web
from aiohttp.test_utils import TestServer as OwnServer

from interpreter.models.policy import Judge
from interpreter.policy.guards import Guards


async def test_hung_lookups_of_one_judge_leave_other_judges_and_the_loops_threads_free(monkeypatch):
    is_released, look_up = threading.Event(), socket.getaddrinfo

    def on_loopback(host, *arguments, **options):
        if host == "hung.example":
            is_released.wait(60)
        return look_up("127.0.0.1", *arguments, **options)

    async def allow(request):
        return web.json_response({"decision": "allow"})

    monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
    application = web.Application()
    application.router.add_post("/", allow)
    async with OwnServer(application) as judge:
        hung = Guards([], Judge(url=f"http://hung.example:{judge.port}/", timeout_s=0.05))
        try:
            verdicts = await asyncio.gather(*(hung.screen("1", {}) for _ in range(40)))
            assert {verdict.action for verdict in verdicts} == {"deny"}
            other = Guards([], Judge(url=f"http://other.example:{judge.port}/"))
            assert (await other.screen("1", {})).action == "allow"
            assert await asyncio.to_thread(is_released.is_set) is False
        finally:
            is_released.set()
