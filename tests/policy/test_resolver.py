"""Projects' shares of the proxy's DNS lookups. The name server is a function, so nothing is looked up."""

import asyncio
import threading
from ipaddress import ip_address

import pytest

from interpreter.common import limits
from interpreter.egress.request_record import EgressError
from interpreter.egress.resolver import Resolver
from tests.support.client import eventually

ADDRESS = ip_address("203.0.113.7")


class NameServer:
    """It answers for names that start with "hung" only when released."""

    def __init__(self):
        self.asked, self.released = [], threading.Event()

    def __call__(self, name):
        self.asked.append(name)
        if name.startswith("hung"):
            self.released.wait(60)
        if name.startswith("unknown"):
            raise OSError("no such name")
        return [str(ADDRESS)] * 2


@pytest.fixture
async def names():
    yield (server := NameServer())
    server.released.set()
    await eventually(lambda: not any(thread.name == "lookup" for thread in threading.enumerate()))


async def hang(resolver, project, count):
    return [asyncio.create_task(resolver.resolve(project, f"hung{n}.example")) for n in range(count)]


async def failures(lookups):
    return {str(error) for error in await asyncio.gather(*lookups, return_exceptions=True)}


async def test_a_name_gives_its_addresses_and_an_address_is_not_looked_up(names):
    resolver = Resolver(names)
    assert await resolver.resolve("a", "a.example") == await resolver.resolve("a", ADDRESS) == [ADDRESS]
    with pytest.raises(EgressError, match="could not be resolved"):
        await resolver.resolve("a", "unknown.example")
    assert names.asked == ["a.example", "unknown.example"]


async def test_hung_lookups_cost_only_their_own_project_and_every_wait_ends(names, clock):
    resolver, most = Resolver(names), limits.MAX_PROJECT_LOOKUPS
    hung = await hang(resolver, "a", 200)
    await eventually(lambda: len(names.asked) == most)
    # All of the other's are under way at once, and it has no need to wait.
    others = await hang(resolver, "b", most - 1)
    await eventually(lambda: len(names.asked) == 2 * most - 1)
    assert await resolver.resolve("b", "b.example") == [ADDRESS]
    await clock.advance(limits.LOOKUP_TIMEOUT_S + 1)
    assert await failures(hung + others) == {
        "its name could not be resolved in 10 s",
        "its name could not be looked up, as earlier lookups are still unanswered",
    }
    # The timeout has freed no thread, so it gives the project no new one.
    late = asyncio.create_task(resolver.resolve("a", "a.example"))
    await clock.advance(1)
    assert (late.done(), len(names.asked)) == (False, 2 * most)
    names.released.set()
    assert await late == [ADDRESS]


async def test_one_dead_name_takes_one_thread(names):
    resolver = Resolver(names)
    hung = [asyncio.create_task(resolver.resolve("a", "hung.example")) for _ in range(100)]
    await eventually(lambda: names.asked)
    hung.pop(0).cancel()
    assert await resolver.resolve("a", "a.example") == [ADDRESS]
    names.released.set()
    assert await asyncio.gather(*hung) == [[ADDRESS]] * 99
    assert names.asked == ["hung.example", "a.example"]


async def test_a_project_has_a_thread_when_others_hold_all_that_are_shared(names, monkeypatch):
    monkeypatch.setattr(limits, "SHARED_LOOKUPS", 8)
    resolver = Resolver(names)
    hung = [*await hang(resolver, "a", 10), *await hang(resolver, "b", 10)]
    await eventually(lambda: len(names.asked) == 9)
    assert await resolver.resolve("c", "c.example") == [ADDRESS]
    names.released.set()
    assert await asyncio.gather(*hung) == [[ADDRESS]] * 20
