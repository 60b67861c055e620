"""Uses a session at random, and checks it against a model of what it holds and of what was reported saved.

A round of use may be cut short by the death of every sandbox. The check that follows a round demands:

- with no loss reported, the session is exactly as the model has it;
- after a loss, each file is as at the last save that was reported, or newer;
- variables are current or gone, never older, and they are current if no code had run since their save;
- the loss is told.
"""

import json
import random
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import aiohttp

from tests.support.client import Box

FILES = [f"file-{number}" for number in range(5)]
STEPS = [*["cell"] * 4, *["upload"] * 2, "delete", "look", "look", "hibernate", "hibernate"]
STEPS += ["snapshot", "fork", "rollback", "dry run", "pause", "pause"]
# The last is more than a save may hold twice, and more than a small workspace.
PADDINGS = [0, 0, 5000, 1_200_000]
WRITE = """import os
seen = globals().get('seen', []) + [{number}]
file = open('.draft', 'w'); file.write('{number} ' + '.' * {padding}); file.close()
os.rename('.draft', '{name}')
"""
PROBE = f"""import os
found = {{}}
for name in {FILES}:
    if os.path.exists(name): found[name] = open(name).read().partition(' ')[0]
print(repr([globals().get('seen', []), found]).replace("'", '"'))
"""
LONG_AGO = datetime.min.replace(tzinfo=UTC)


class Version(NamedTuple):
    content: str | None
    done_at: datetime | None
    """None if it is not known whether the request had its effect."""


class Interrupted(Exception):
    """A request has failed, as any may when sandboxes die."""


class ModelledSession:
    def __init__(self, box, seed, pause):
        """`pause` is awaited to let time pass, long enough for an autosave."""
        self.box, self._random, self._pause = box, random.Random(seed), pause
        self._number = 0
        self._seen, self._maybe_seen = [], []
        self._files = {name: [Version(None, LONG_AGO)] for name in FILES}
        self._saved_at, self._last_loss = LONG_AGO, None
        self._has_saved_memory = self._may_have_been_told = False
        self.steps_taken, self.losses = [], []

    async def use(self, steps, has_died):
        """Take random steps, until the sandboxes have died. Only then may one fail."""
        try:
            while steps and not has_died():
                steps -= 1
                self.steps_taken.append(step := self._random.choice(STEPS))
                await getattr(self, f"_{step.replace(' ', '_')}")()
                self._note_save((await self._send("GET", ""))["saved_at"])
        except Interrupted as failure:
            assert has_died(), (self.steps_taken[-5:], failure)
            self._may_have_been_told = True

    async def _send(self, method, path, body=None, **options):
        try:
            response = await self.box.request(method, path, body, **options)
        except (aiohttp.ClientError, ConnectionError) as error:
            raise Interrupted(error) from None
        if response.status >= 400:
            assert response.status != 500, response.body
            raise Interrupted(response.body)
        return response.json if response.body else None

    def _note_save(self, saved_at):
        self._saved_at = max(self._saved_at, datetime.fromisoformat(saved_at) if saved_at else LONG_AGO)

    def _next_write(self):
        self._number += 1
        choose = self._random.choice
        return {"number": self._number, "name": choose(FILES), "padding": choose(PADDINGS)}

    async def _change(self, name, content, request):
        self._files[name].append(Version(content, None))
        await request
        self._files[name][-1] = Version(content, datetime.now(UTC))

    async def _run(self, code, status, **options):
        result = await self._send("POST", "/executions", {"code": code, **options})
        self._may_have_been_told |= any("Since the last result" in note for note in result["notes"])
        if result["status"] != status:
            raise Interrupted(result["text"])
        return result

    async def _cell(self):
        write = self._next_write()
        self._has_saved_memory, self._maybe_seen = False, [write["number"]]
        await self._change(write["name"], str(write["number"]), self._run(WRITE.format(**write), "ok"))
        self._seen, self._maybe_seen = [*self._seen, write["number"]], []

    async def _upload(self):
        write = self._next_write()
        name, data = write["name"], f"{write['number']} {'.' * write['padding']}".encode()
        await self._change(name, str(write["number"]), self._send("PUT", f"/files/{name}", data=data))

    async def _delete(self):
        if there := [name for name, versions in self._files.items() if versions[-1].content]:
            name = self._random.choice(there)
            await self._change(name, None, self._send("DELETE", f"/files/{name}"))

    async def _look(self):
        await self._send("GET", "/files")

    async def _require_no_loss(self):
        if (await self._send("GET", ""))["last_loss"] != self._last_loss:
            raise Interrupted("it had a loss")

    async def _hibernate(self):
        asked_at = datetime.now(UTC)
        saved = await self._send("POST", "/hibernate")
        # One that has just been lost gets no new save.
        if saved["last_loss"] == self._last_loss:
            self._saved_at, self._has_saved_memory = asked_at, True

    async def _snapshot(self):
        asked_at = datetime.now(UTC)
        snapshot = await self._send("POST", "/snapshots", {})
        with suppress(aiohttp.ClientError, ConnectionError):
            await self.box.api.request("DELETE", f"/v1/snapshots/{snapshot['id']}")
        # If the sandbox died while the snapshot was written, the session went on from the save before.
        await self._require_no_loss()
        self._saved_at, self._has_saved_memory = asked_at, True

    async def _fork(self):
        """Go on in a fork. Nothing has been saved of that, until it says so."""
        parent, child = self.box, await self._send("POST", "/fork", {})
        await self._require_no_loss()
        self.box = Box(parent.api, child)
        self._saved_at, self._last_loss, self._has_saved_memory = LONG_AGO, None, False
        with suppress(aiohttp.ClientError, ConnectionError):
            await parent.request("DELETE")

    async def _rollback(self):
        write, self._has_saved_memory = self._next_write(), False
        # If the rollback itself is cut short, what the cell did may stand.
        self._maybe_seen = [write["number"]]
        self._files[write["name"]].append(Version(str(write["number"]), None))
        result = await self._run(WRITE.format(**write) + "1 / 0", "error", rollback_on_error=True)
        if not result["rolled_back"]:
            raise Interrupted(result["text"])
        self._maybe_seen = []
        self._files[write["name"]].pop()

    async def _dry_run(self):
        await self._run(WRITE.format(**self._next_write()), "ok", dry_run=True)

    def _allowed(self, name, since):
        """The newest version that was in place at a time, and all that came or may have come after it."""
        versions = self._files[name]
        first = max(n for n, version in enumerate(versions) if version.done_at and version.done_at <= since)
        return {version.content for version in versions[first:]}

    async def check(self):
        """Compare the session with the model, and then take over what it holds."""
        result = await self.box.run(PROBE)
        assert result["status"] == "ok", result["text"]
        seen, found = json.loads(result["outputs"][0]["text"])
        loss, story = (
            (await self.box.get())["last_loss"],
            (self.box.id, self.steps_taken[-8:], result["text"]),
        )
        is_new_loss = loss != self._last_loss
        for name, versions in self._files.items():
            since = self._saved_at if is_new_loss else datetime.now(UTC)
            assert found.get(name) in self._allowed(name, since), (name, versions[-4:], since, loss, story)
            versions.append(Version(found.get(name), datetime.now(UTC)))
        if is_new_loss and loss["restored"] != "memory":
            assert not self._has_saved_memory, story
            # One cell may have come just after the loss.
            assert seen in ([], self._maybe_seen, self._seen[-1:]), story
        else:
            assert seen in (self._seen, self._seen + self._maybe_seen), (self._seen, story)
        if is_new_loss:
            assert self._may_have_been_told or "sandbox was lost" in result["text"], story
            self.losses.append(loss["restored"])
        self._seen, self._maybe_seen, self._last_loss = seen, [], loss
        self._has_saved_memory = self._may_have_been_told = False
