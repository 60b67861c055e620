"""The system's Firefox, headless, driven by WebDriver BiDi. Playwright needs commands that Debian's lacks."""

import asyncio
import itertools
import json
import shutil
from contextlib import asynccontextmanager

import aiohttp

from tests.support.client import eventually

SHIFT, ENTER, TAB = "\ue008", "\ue006", "\ue004"
# Also looks inside the transcript's shadow root.
FIND = """(selector, text) => [document, document.querySelector("cellblock-transcript")?.shadowRoot]
    .flatMap((root) => [...(root?.querySelectorAll(selector) ?? [])])
    .filter((found) => found.checkVisibility() && !found.disabled)
    .find((found) => new RegExp(text, "s").test(found.textContent))"""


class Firefox:
    """One tab. `errors` has what its scripts have raised."""

    def __init__(self, socket):
        self._socket, self._ids, self.errors = socket, itertools.count(), []

    async def _call(self, method, **params):
        await self._socket.send_json({"id": next(self._ids), "method": method, "params": params})
        while (message := await self._socket.receive_json())["type"] == "event":
            if message["params"]["type"] == "javascript" and message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    async def start(self):
        await self._call("session.new", capabilities={})
        await self._call("session.subscribe", events=["log.entryAdded"])
        self._tab = (await self._call("browsingContext.getTree"))["contexts"][0]["context"]

    async def open(self, url):
        await self._call("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    async def find(self, selector, text="", *, in_frame=False):
        """Wait for a visible, enabled element whose text matches a pattern."""

        async def found():
            [tab] = (await self._call("browsingContext.getTree", root=self._tab))["contexts"]
            for place in tab["children"] if in_frame else [tab]:
                reply = await self._call(
                    "script.evaluate",
                    expression=f"({FIND})(...{json.dumps([selector, text])})",
                    target={"context": place["context"]},
                    awaitPromise=False,
                )
                if node := reply.get("result", {}).get("sharedId"):
                    return {"sharedId": node}
            return None

        return await eventually(found)

    async def _act(self, kind, *actions):
        await self._call(
            "input.performActions",
            context=self._tab,
            actions=[{"type": kind, "id": kind, "actions": actions}],
        )

    async def click(self, selector, text=""):
        origin = {"type": "element", "element": await self.find(selector, text)}
        steps = ({"type": step, "button": 0} for step in ("pointerDown", "pointerUp"))
        await self._act("pointer", {"type": "pointerMove", "x": 0, "y": 0, "origin": origin}, *steps)

    async def type(self, keys, holding=""):
        steps = [
            *(("keyDown", key) for key in holding),
            *((step, key) for key in keys for step in ("keyDown", "keyUp")),
            *(("keyUp", key) for key in holding),
        ]
        await self._act("key", *({"type": step, "value": key} for step, key in steps))


@asynccontextmanager
async def firefox(profile):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "This test needs Firefox on PATH."
    # Its own services, such as updates, then reach nothing.
    (profile / "user.js").write_text('user_pref("network.dns.disabled", true);')
    options = ["--headless", "--no-remote", "--window-size=1300,1000", "--remote-debugging-port=0"]
    process = await asyncio.create_subprocess_exec(program, *options, "--profile", profile)
    try:
        server_file = profile / "WebDriverBiDiServer.json"
        address = json.loads(await eventually(lambda: server_file.exists() and server_file.read_text()))
        url = f"ws://{address['ws_host']}:{address['ws_port']}/session"
        async with aiohttp.ClientSession() as http, http.ws_connect(url) as socket:
            tab = Firefox(socket)
            await tab.start()
            yield tab
    finally:
        process.terminate()
        await process.wait()
