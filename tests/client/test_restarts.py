import asyncio
import json

import pytest

from interpreter import AsyncClient, NoConnection
from tests.support.client import SMALL, eventually
from tests.support.server import TOKEN

COUNT = """
import os, time
runs = globals().get('runs', 0) + 1
for n in range(40):
    print(n, flush=True)
    while n == 20 and not os.path.exists('go'):
        time.sleep(0.05)
"""
NUMBERS = "".join(f"{n}\n" for n in range(40))


@pytest.mark.parametrize("how", ["kill", "stop"])
async def test_a_restart_in_mid_cell_goes_unnoticed(own_server, how):
    server = (await own_server(limits_profiles=json.dumps([SMALL]))).server
    async with AsyncClient(server.url, TOKEN) as client, client.session(limits=SMALL) as session:
        seen = []

        async def follow():
            async for event in session.stream(COUNT):
                seen.append(event)

        following = asyncio.create_task(follow())
        await eventually(lambda: "20\n" in "".join(event.text for event in seen))
        call = {"type": "tool_use", "id": "1", "name": "run_code", "input": {"code": "runs"}}
        waiting = asyncio.gather(
            session.run("runs += 0; queued = globals().get('queued', 0) + 1; queued"),
            session.call_tools(call),
            session.command("until [ -e go ]; do sleep 0.1; done; echo once >> log; cat log"),
        )

        async def are_all_accepted():
            return len(await session.history()) == 3

        await eventually(are_all_accepted)
        await asyncio.to_thread(getattr(server, how))
        uploading = asyncio.create_task(session.files.write("go", ""))
        await asyncio.to_thread(server.start)
        (queued, answered, command), *_ = await asyncio.gather(waiting, uploading, following)

        assert "".join(event.text for event in seen) == NUMBERS
        assert (seen[-1].status, queued.value, command.stdout) == ("ok", "1", "once\n")
        assert answered[0]["content"][0]["content"][0]["text"].split()[0] == "1"
        assert len(await session.history()) == 3


async def test_patience_has_an_end(own_server):
    server = (await own_server(use_templates=False)).server
    async with AsyncClient(server.url, TOKEN, retry_s=0.3) as client:
        assert await client.sessions() == []
        server.kill()
        with pytest.raises(NoConnection):
            await client.sessions()
