"""Open WebUI's requests reach a user's session through any node."""

import asyncio

import pytest

from tests.agents.test_open_terminal import ECHO_SERVICE, names, sessions
from tests.cluster.helpers import drain
from tests.cluster.test_real_nodes import real  # noqa: F401
from tests.support.client import connect
from tests.support.open_terminal import Chat, read_until, shown


async def test_a_user_has_one_session_through_every_node_and_after_a_move(a, b):
    chats = [Chat(node.api) for node in (a, b)]
    await asyncio.gather(*(chat.run(f"touch {number}") for number, chat in enumerate(chats * 2)))
    [session] = (await sessions(a.api)).values()
    holder, other = (a, b) if session["node"] == "a" else (b, a)
    far = Chat(other.api)
    (await far.upload("in", "large", data := bytes(range(256)) * 4096)).expect(200)
    await far.post("/files/cwd", path="in")
    done = await far.post("/execute", command="echo done")
    assert (await names(far, ".."), holder.backend.sandboxes != other.backend.sandboxes) == (
        [*"0123", "in"],
        True,
    )

    await drain(other, session["node"])
    for chat in chats:
        assert await names(chat) == ["large"]
        assert (await chat.request("GET", "/files/view", path="in/large")).body == data
        assert shown(await chat.get(f"/execute/{done['id']}/status")) == "done\r\n"
    # A node that is drained sends a new user's first upload on.
    (await Chat(holder.api, "bob").upload(".", "first", data)).expect(200)
    assert await names(Chat(other.api, "bob")) == ["first"]


@pytest.mark.thorough
@pytest.mark.timeout(300)
async def test_shells_and_ports_work_through_another_node(real):  # noqa: F811
    real.skip_image_upload()
    async with connect(real.add("a")) as a, connect(real.add("b")) as b:
        await Chat(a).post("/files/write", path="service.py", content=ECHO_SERVICE)
        [session] = (await sessions(a)).values()
        far = Chat(b if session["node"] == "a" else a)
        await far.until_it_shows(await far.start("python3 service.py"), "serving")
        reply = await far.request("PUT", "/proxy/8123/", data=b"sent")
        assert (reply.body.endswith(b"sent"), b"ellblock" in reply.body) == (True, False)
        async with far.shell(await far.post("/api/terminals")) as socket:
            await socket.send_bytes(b"echo $((6 * 7))\r")
            await read_until(socket, b"42\r\n")
            assert "42" in (await far.get("/api/terminals/user/output"))["output"]
