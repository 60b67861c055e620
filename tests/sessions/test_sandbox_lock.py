import asyncio
import itertools
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from interpreter.sessions.control.sandbox_lock import LockTimeout, SandboxLock

USES = st.sampled_from(["shared", "command", "checkpoint", "exclusive"])
STEPS = st.lists(
    st.tuples(USES | st.sampled_from(["leave", "cancel", "call off"]), st.integers(0, 9), st.booleans())
)


def clash(one, other):
    return "exclusive" in (one, other) or ("checkpoint" in (one, other) and "command" not in (one, other))


@given(STEPS)
def test_clashing_uses_never_overlap_and_no_one_is_left_waiting(steps):
    async def play():
        lock, inside, users = SandboxLock(), [], []

        async def use(kind, leave, call_off):
            with suppress(LockTimeout):
                async with lock.hold(kind, unless=call_off):
                    inside.append(kind)
                    try:
                        assert not any(itertools.starmap(clash, itertools.combinations(inside, 2)))
                        await leave.wait()
                    finally:
                        inside.remove(kind)

        for step, who, lets_time_pass in steps:
            if step not in ("leave", "cancel", "call off"):
                events = asyncio.Event(), asyncio.Event()
                users.append((asyncio.create_task(use(step, *events)), *events))
            elif users:
                task, leave, call_off = users[who % len(users)]
                {"leave": leave.set, "cancel": task.cancel, "call off": call_off.set}[step]()
            for _ in range(who if lets_time_pass else 0):
                await asyncio.sleep(0)
        for _, leave, _ in users:
            leave.set()
        endings = await asyncio.wait_for(
            asyncio.gather(*(user[0] for user in users), return_exceptions=True), 30
        )
        assert [ending for ending in endings if isinstance(ending, Exception)] == []
        assert lock.is_free

    asyncio.run(play())
