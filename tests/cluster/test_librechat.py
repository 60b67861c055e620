"""LibreChat's requests go to any node, and a user's files may be on another node than the code."""

import asyncio

from tests.cluster.helpers import drain, listed
from tests.support.client import eventually
from tests.support.librechat import User


async def test_a_conversation_and_its_files_are_found_from_any_node_and_through_a_drain(a, b):
    at_a, at_b, data = User(a, "ann"), User(b, "ann"), bytes(range(256)) * 4096
    files = await at_a.upload({"in é.bin": data})
    await at_b.run("x = 6", lang="py")
    nodes = {session["metadata"]["librechat"]: session["node"] for session in await listed(a)}
    assert nodes == {"files": "a", "workspace": "b"}

    code = "open('out é.bin', 'wb').write(open('in é.bin', 'rb').read() * 2); x"
    gone = files[0] | {"id": "a" * 21, "name": "gone.txt"}
    made = await at_a.run(code, lang="py", files=[*files, gone])
    assert made["stdout"].startswith("6") and "Ask the user to attach it again" in made["stderr"]
    assert await at_b.download(*made["files"]) == data * 2
    assert (await at_b.describe(*made["files"])).json["originalFilename"] == "out é.bin"
    assert (await User(b, "bob").run("ls", None, files=files))["stdout"] == ""
    assert (await at_b.run("ls", None, files=await at_b.upload({"b.txt": b""})))["stdout"] == "b.txt\n"

    async def is_busy():
        return running.done() or any(session["busy"] for session in await listed(a))

    code = "import time\nx += 1\ntime.sleep(2)\nopen('x.txt', 'w').write(str(x))"
    running = asyncio.create_task(at_a.run(code, lang="py"))
    await eventually(is_busy)
    await drain(a, "b")
    assert await at_b.download(*(await running)["files"]) == b"7"
