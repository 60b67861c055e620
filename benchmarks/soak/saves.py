"""Two projects' sessions are used at random, while every sandbox is killed.

They draw on the pool, and are hibernated, forked, rolled back, snapshotted and autosaved. After each round,
each is checked against a model of what it holds and of what was reported saved.
"""

import asyncio
import os
import random
import signal
from collections import Counter
from contextlib import suppress

from tests.support.client import SMALL, connect
from tests.support.saved_model import ModelledSession
from tests.support.tenants import new_tenant

SESSIONS_PER_PROJECT = 4
AUTOSAVE_AFTER_S = 1
TIME_LIMIT_S = 1500
SETTINGS = {
    "autosave_after_s": AUTOSAVE_AFTER_S,
    "hibernate_after_s": 8,
    "admission_wait_s": 60,
    "busy_wait_s": 60,
    "limits_profiles": '[{"memory_mb": 512, "pids": 64, "disk_mb": 32}]',
}
DISASTERS = ("deaths of all sandboxes", "deaths of all sandboxes and the server", "quiet rounds")


def kill_all_sandboxes(server, footprint):
    footprint.note(sandboxes := server.sandboxes())
    for sandbox in sandboxes:
        # One may be starting or ending just now.
        with suppress(OSError, ValueError):
            os.kill(int(sandbox.sentry_pid.read_text()), signal.SIGKILL)


async def play_round(server, footprint, sessions, chance):
    """Use all sessions at once, until a disaster comes. Return its name, and what the checks found."""
    disaster, has_died = chance.choice(DISASTERS), asyncio.Event()
    using = asyncio.gather(*(each.use(8, has_died.is_set) for each in sessions), return_exceptions=True)
    if disaster != "quiet rounds":
        await asyncio.wait([using], timeout=chance.uniform(1, 20))
        has_died.set()
        if kills_server := disaster.endswith("server"):
            server.kill()
        kill_all_sandboxes(server, footprint)
        if kills_server:
            await asyncio.to_thread(server.start)
    failures = await using
    # A sandbox's death takes a moment to be seen.
    await asyncio.sleep(1)
    failures += await asyncio.gather(*(each.check() for each in sessions), return_exceptions=True)
    return disaster, [failure for failure in failures if failure]


async def delete_others(clients, sessions):
    """Delete the forks and parents that a disaster has left behind."""
    for client in clients:
        for listed in (await client.request("GET", "/v1/sessions")).expect(200)["items"]:
            if listed["id"] not in {each.box.id for each in sessions}:
                await client.request("DELETE", f"/v1/sessions/{listed['id']}")


async def soak(server, footprint, rounds, seed):
    """Return the counts of what was done, and of the faults that were found."""
    counts, broken, chance = Counter(), 0, random.Random(seed)
    async with (
        asyncio.timeout(TIME_LIMIT_S),
        connect(server) as api,
        new_tenant(api) as first,
        new_tenant(api) as second,
    ):
        clients = [await first.client(), await second.client()]
        sessions = [
            ModelledSession(
                await client.create(limits=SMALL),
                chance.random(),
                lambda: asyncio.sleep(2 * AUTOSAVE_AFTER_S),
            )
            for client in clients * SESSIONS_PER_PROJECT
        ]
        for _ in range(rounds):
            disaster, failures = await play_round(server, footprint, sessions, chance)
            counts[disaster] += 1
            broken += len(failures)
            print(*map(repr, failures), sep="\n", end="\n" * bool(failures), flush=True)
            await delete_others(clients, sessions)
        footprint.note(server.sandboxes())
    for each in sessions:
        counts.update(f"steps: {step}" for step in each.steps_taken)
        counts.update(f"losses, after which came back: {restored}" for restored in each.losses)
    return counts, {"differences from the model": broken}
