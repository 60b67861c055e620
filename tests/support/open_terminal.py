"""The real Open Terminal server, and a client that sends what Open WebUI sends to it or to Cellblock."""

import asyncio
import hashlib
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import aiohttp

from interpreter.sandbox import host_tools
from tests.support.client import connect, eventually
from tests.support.server import ASSETS, TOKEN

REQUIREMENTS = Path(__file__).parents[1] / "agents/open_terminal_requirements.txt"


class Chat:
    """One chat of one user. `base` is the path of the URL that Open WebUI is given."""

    def __init__(self, api, user="ann", chat="first", base="/open-terminal/user", token=TOKEN):
        self.api, self.base, self.token = api, base, token
        self.headers = {name: value for name, value in (("X-User-Id", user), ("X-Session-Id", chat)) if value}

    async def request(self, method, route, body=None, /, *, data=None, headers=None, **query):
        path = self.base + route + (f"?{urlencode(query, doseq=True)}" if query else "")
        return await self.api.request(method, path, body, data=data, headers=self.headers | (headers or {}))

    async def get(self, route, /, **query):
        return (await self.request("GET", route, **query)).expect(200)

    async def post(self, route, /, **body):
        return (await self.request("POST", route, body)).expect(200)

    async def start(self, command, **fields):
        return (await self.request("POST", "/execute", {"command": command, **fields}, wait=0)).expect(200)

    async def run(self, command, **fields):
        result = (await self.request("POST", "/execute", {"command": command, **fields}, wait=60)).expect(200)
        assert (result["status"], result["exit_code"]) == ("done", 0), result
        return shown(result)

    async def until_it_shows(self, process, text):
        async def has_shown():
            return (
                text in shown(status := await self.get(f"/execute/{process['id']}/status", wait=0)) and status
            )

        return await eventually(has_shown)

    async def upload(self, directory, name, content):
        form = aiohttp.FormData(quote_fields=False)
        form.add_field("file", content, filename=name)
        return await self.request("POST", "/files/upload", data=form, directory=directory)

    @asynccontextmanager
    async def shell(self, terminal, token=None):
        """As Open WebUI connects: with no token in the handshake, and then with it in a message."""
        url = self.api.url(f"{self.base}/api/terminals/{terminal['id']}")
        async with aiohttp.ClientSession() as http, http.ws_connect(url, headers=self.headers) as socket:
            await socket.send_json({"type": "auth", "token": token or self.token})
            yield socket


def shown(process):
    return "".join(piece["data"] for piece in process["output"])


async def read_until(socket, text):
    screen = b""
    while text not in screen:
        try:
            screen += await socket.receive_bytes(timeout=60)
        except TimeoutError:
            raise AssertionError(f"{text!r} did not come after {screen[-1000:]!r}") from None
    return screen


async def close_code(socket):
    async for _ in socket:
        pass
    return socket.close_code


def install():
    """Make the real server's virtual environment, once for all workers and runs. Return its Python."""
    digest = hashlib.sha256(REQUIREMENTS.read_bytes() + sys.version.encode()).hexdigest()[:16]
    folder = ASSETS / "test-peers" / f"open-terminal-{digest}"
    python, uv = folder / "bin/python", Path(sys.executable).with_name("uv")
    with host_tools.locked_scratch(folder.parent, lambda message: None):
        if not (folder / ".installed").exists():
            host_tools.run("make an environment", [uv, "venv", "--clear", "--python", sys.executable, folder])
            host_tools.run(
                "install Open Terminal",
                [uv, "pip", "install", "--python", python, "--no-deps", "-r", REQUIREMENTS],
            )
            (folder / ".installed").touch()
    return python


@asynccontextmanager
async def real_server(folder):
    """Serve on loopback, with `folder/workspace` as its home. It runs commands on this host, unconfined."""
    python, home, log_path = await asyncio.to_thread(install), folder / "workspace", folder / "log"
    home.mkdir()
    env = {
        "PATH": f"{python.parent}:{os.defpath}",
        "HOME": str(folder),
        "LANG": "C.UTF-8",
        "OPEN_TERMINAL_API_KEY": (key := os.urandom(16).hex()),
        "OPEN_TERMINAL_EXECUTE_TIMEOUT": "10",
    }
    argv = [python, "-m", "uvicorn", "open_terminal.main:app", "--host", "127.0.0.1", "--port", "0"]
    # It looks for ports in all of /proc, and misses them if any process there ends meanwhile.
    argv = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child", *argv]
    with log_path.open("wb") as log:
        process = subprocess.Popen(argv, cwd=home, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:

        def address():
            assert process.poll() is None, log_path.read_text()
            return re.search(r"running on (http://\S+)", log_path.read_text())

        async with connect(SimpleNamespace(url=(await eventually(address))[1]), key) as api:
            yield SimpleNamespace(api=api, key=key, home=str(home))
    finally:
        process.kill()
        process.wait(60)


if __name__ == "__main__":
    install()
