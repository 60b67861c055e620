"""The pool follows demand."""

import asyncio

import pytest

from interpreter.sessions.provisioning.pool_size import REMEMBERED_S
from tests.fakes.sandbox import SandboxHandle

pytestmark = pytest.mark.in_memory
GROWING = {"pool_size": 2, "use_templates": True}


async def pool(api):
    [stock] = (await api.request("GET", "/v1/pool")).expect(200)["items"]
    return stock["ready"], stock["target"]


async def burst(api, size):
    """Return how many of its sessions the pool had ready."""
    pooled = {*api.server.backend.sandboxes}
    boxes = await asyncio.gather(*(api.create() for _ in range(size)))
    served = sum(api.server.sandbox_of(box.id).id in pooled for box in boxes)
    await asyncio.gather(*(box.request("DELETE") for box in boxes))
    return served


async def test_bursts_a_minute_apart_are_served_from_it_and_then_it_shrinks(own_server, clock):
    api, served = await own_server(**GROWING), []
    await clock.advance(5)
    for _ in range(3):
        served.append(await burst(api, 20))
        await clock.advance(60)
    assert (served, await pool(api)) == ([2, 20, 20], (20, 20))
    await clock.advance(REMEMBERED_S - 120)
    await burst(api, 5)
    await clock.advance(90)
    assert await pool(api) == (5, 5)
    await clock.advance(REMEMBERED_S)
    assert (await pool(api), len(api.server.backend.sandboxes)) == ((2, 2), 2)


async def test_sessions_that_come_one_by_one_do_not_grow_it(own_server, clock):
    api = await own_server(**GROWING)
    for _ in range(6):
        await clock.advance(6)
        assert await burst(api, 1) == 1
    await clock.advance(6)
    assert await pool(api) == (2, 2)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"max_pool_size": 4}, 4),
        ({"max_pool_size": 1}, 2),
        ({"pool_size": 0}, 0),
        ({"pool_size": 0, "max_pool_size": 3}, 3),
        ({"use_templates": False}, 2),
    ],
)
async def test_it_grows_only_as_far_as_the_settings_allow(own_server, clock, settings, size):
    api = await own_server(**GROWING | settings)
    await clock.advance(5)
    await burst(api, 6)
    await clock.advance(20)
    assert await pool(api) == (size, size)


async def test_it_leaves_a_quarter_of_the_memory_and_gives_way_to_sessions(own_server, clock, monkeypatch):
    monkeypatch.setattr(SandboxHandle, "memory_bytes", lambda _: 200 << 20)
    api = await own_server(**GROWING, total_memory_mb=2050, max_sessions=20)
    await clock.advance(5)
    await burst(api, 9)
    await clock.advance(20)
    assert await pool(api) == (7, 9)
    for _ in range(9):
        await api.create(env={"TZ": "UTC"})
    await clock.advance(1.5)
    assert await pool(api) == (1, 9)
