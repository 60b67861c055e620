"""Random use, with every sandbox killed at a random moment: nothing that was reported saved is lost."""

import asyncio
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fakes.clock import movable_clock
from tests.fakes.server import MemoryServer
from tests.support.client import connect
from tests.support.saved_model import ModelledSession

POINTS = ["pack", "after pack", "checkpoint", "restore", "after restore", "job_end", "after write_file"]
rounds = st.tuples(st.integers(1, 8), st.sampled_from([None, *POINTS]), st.booleans())


async def play_round(server, clock, session, steps, point, kills_server):
    """Kill all sandboxes when one comes to `point`, or else after the last step."""
    has_died, hold = asyncio.Event(), point and server.backend.hold(point)
    using = asyncio.create_task(session.use(steps, has_died.is_set))
    while not using.done() and not (hold and hold.is_reached):
        await clock.advance(0.25)
    has_died.set()
    for sandbox in server.sandboxes():
        sandbox.kill()
    server.backend.release_all()
    if kills_server:
        await server.crash()
        await server.start()
    while not using.done():
        await clock.advance(0.25)
    using.result()
    await clock.advance(1)
    await session.check()


async def play(folder, seed, script):
    with movable_clock() as clock:
        async with MemoryServer(folder, clock, autosave_after_s=1) as server, connect(server) as api:
            session = ModelledSession(await api.create(), seed, lambda: asyncio.sleep(2))
            for steps, point, kills_server in script:
                await play_round(server, clock, session, steps, point, kills_server)
            if any("could not start" in line for line in server.errors()):
                server.expect_error("could not start")


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.lists(rounds, min_size=2, max_size=4))
def test_nothing_that_was_reported_saved_is_lost(seed, script):
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(play(Path(folder), seed, script))
