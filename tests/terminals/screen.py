"""A plain client of a terminal's WebSocket."""

import asyncio
import re
from contextlib import asynccontextmanager


class Screen:
    """Collects what a terminal's socket sends."""

    def __init__(self, socket):
        self.socket, self.position, self.messages, self._read = socket, 0, [], 0

    @property
    def text(self):
        # Adding each piece to one string would copy all of a flood for each.
        return "".join(message["data"] for message in self.messages if message["type"] == "output")

    async def receive(self):
        try:
            message = await asyncio.wait_for(self.socket.receive_json(), 60)
        except (TimeoutError, TypeError) as error:
            raise AssertionError(f"nothing more came after {self.text[-1000:]!r}") from error
        self.messages.append(message)
        if message["type"] == "output":
            self.position = message["position"]
        return message

    async def next(self, kind):
        while (message := await self.receive())["type"] != kind:
            pass
        return message

    async def shows(self, pattern):
        """Wait for a match in what follows the last one."""
        while not (found := re.compile(pattern).search(self.text, self._read)):
            await self.receive()
        self._read = found.end()
        return found

    async def type(self, text):
        await self.socket.send_json({"type": "input", "data": text})

    async def run(self, command):
        """Type a command, and return what it prints."""
        await self.type(f'echo "<""<$({command})>"">"\r')
        return (await self.shows(r"(?s)<<(.*?)>>"))[1].replace("\r\n", "\n")


@asynccontextmanager
async def attached(box, terminal, after=0, wake=True):
    url = box.api.url(f"{box.path}/terminals/{terminal['id']}?after={after}&wake={wake}")
    async with box.api.http.ws_connect(url, max_msg_size=0) as socket:
        yield Screen(socket)


@asynccontextmanager
async def shell(box, **fields):
    """Open a terminal, and wait for its prompt."""
    terminal = await box.post("/terminals", **fields)
    async with attached(box, terminal) as screen:
        screen.terminal, screen.path = terminal, f"/terminals/{terminal['id']}"
        await screen.shows(r"\$ ")
        yield screen


async def has_process(box, pattern):
    return (await box.command("pgrep", "-f", f"^{pattern}"))["exit_code"] == 0
