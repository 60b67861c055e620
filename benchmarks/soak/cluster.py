"""Three nodes under load, while they are killed, paused, cut off and replaced, and their stores are away.

Each cell calls a server outside the sandbox with its own name, which is the truth about what ran. It also
adds its name to a file and to a variable, and returns both, against which every save and loss is checked.
"""

import asyncio
import json
import random
import shutil
import signal
from collections import Counter
from contextlib import ExitStack

from interpreter import AsyncClient
from interpreter.errors import RequestError
from tests.support.origin import origin
from tests.support.server import TOKEN

LEASE_S = 6
SETTINGS = {
    "lease_s": LEASE_S,
    "autosave_after_s": 2,
    "pool_size": 1,
    "stop_grace_s": 12,
    "collect_after_s": 5,
}
HUNG_AFTER_S, TIME_LIMIT_S = 180, 3000
SHORT_S, LONG_S = LEASE_S / 2, LEASE_S * 2.5
CELL = """
import json, time, urllib.request
urllib.request.urlopen('{url}/{name}').read()
time.sleep({pause})
with open('ran', 'a') as file: file.write('{name} ')
globals().setdefault('ran', []).append('{name}')
print(json.dumps([open('ran').read().split(), ran]))"""
FAULTS = (
    "lost beyond the last save",
    "losses not told",
    "run twice",
    "ended well but never ran",
    "hung",
    "lost in a clean move or a short outage",
)


class User:
    """One session's client, which runs cells until it is told to stop."""

    def __init__(self, session, number, url, seed, counts):
        self.session, self.number, self.url = session, number, url
        self.random, self.counts = random.Random(f"{seed}-{number}"), counts
        self.ok, self.finished_at, self.saved_at = [], {}, None
        self.in_file, self.in_memory = [], []
        self.was_told, self.is_between_cells = False, asyncio.Event()

    async def work(self, may_go_on, is_over):
        number = 0
        while not is_over.is_set():
            self.is_between_cells.set()
            await may_go_on.wait()
            self.is_between_cells.clear()
            await self.step(f"s{self.number}-{(number := number + 1)}")
            await asyncio.sleep(self.random.uniform(0, 1))
        self.is_between_cells.set()

    async def step(self, name, pause=None):
        try:
            async with asyncio.timeout(HUNG_AFTER_S):
                await self.run_cell(name, self.random.choice([0, 0, 0.2, 3]) if pause is None else pause)
                self.saved_at = (await self.session.info()).saved_at or self.saved_at
                if self.random.random() < 0.04:
                    await self.session.hibernate()
                    self.counts["hibernations"] += 1
        except TimeoutError:
            self.counts["hung"] += 1
        except RequestError as error:
            self.counts[f"refused with {error.code}"] += 1

    async def run_cell(self, name, pause):
        result = await self.session.run(CELL.format(url=self.url, name=name, pause=pause))
        self.counts[f"cells that ended {result.status}"] += 1
        self.was_told |= result.state_lost
        if not result.ok:
            return
        in_file, in_memory = json.loads(result.stdout)
        gone = set(self.in_file) - set(in_file)
        is_saved = (
            self.saved_at and self.finished_at[n] < self.saved_at for n in gone if n in self.finished_at
        )
        self.counts["lost beyond the last save"] += sum(map(bool, is_saved))
        if gone or set(self.in_memory) - set(in_memory):
            self.counts["losses"] += 1
            self.counts["losses not told"] += not self.was_told
        self.in_file, self.in_memory, self.was_told = in_file, in_memory, False
        self.ok.append(name)
        self.finished_at[name] = result.finished_at


class Faults:
    """Each method injects one fault, and returns when it is over."""

    def __init__(self, cluster, inbound, footprint, seed):
        self.cluster, self.inbound, self.footprint, self.random = (
            cluster,
            inbound,
            footprint,
            random.Random(seed),
        )

    def busiest(self):
        return max(self.cluster.nodes, key=lambda node: (len(node.sandboxes()), self.random.random()))

    async def kill_and_restart(self):
        (node := self.busiest()).kill()
        await asyncio.sleep(self.random.choice([0, LONG_S]))
        await asyncio.to_thread(node.start)

    async def lose_a_machine(self):
        (node := self.busiest()).kill()
        self.footprint.note(node.sandboxes())
        await asyncio.gather(*(sandbox.remove() for sandbox in node.sandboxes()))
        shutil.rmtree(node.data_dir)
        await asyncio.to_thread(node.start)

    async def pause(self):
        (node := self.busiest()).process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(LONG_S)
        finally:
            node.process.send_signal(signal.SIGCONT)

    async def partition(self):
        node = self.busiest()
        await self._cut([node.links.database, node.links.objects, self.inbound[node.name]], LONG_S, "cut")

    async def cut_off_from_the_database(self):
        await self._cut([self.busiest().links.database], LONG_S, "cut")

    async def long_database_outage(self):
        await self._cut([node.links.database for node in self.cluster.nodes], LONG_S)

    async def short_database_outage(self):
        await self._cut([node.links.database for node in self.cluster.nodes], SHORT_S)

    async def store_outage(self):
        await self._cut([node.links.objects for node in self.cluster.nodes], LONG_S)

    async def replace_a_node(self):
        node = self.busiest()
        assert await asyncio.to_thread(node.stop) == 0
        await asyncio.to_thread(node.start)

    async def drain(self):
        node = self.busiest()
        for method in ("POST", "DELETE"):
            await asyncio.to_thread(node.call, method, f"/v1/nodes/{node.name}/drain")

    async def _cut(self, proxies, for_s, way=None):
        way = way or self.random.choice(["cut", "refuse"])
        for proxy in proxies:
            getattr(proxy, way)()
        await asyncio.sleep(for_s)
        for proxy in proxies:
            proxy.mend()

    HARMLESS = (short_database_outage, store_outage, replace_a_node, drain)
    ALL = (
        kill_and_restart,
        lose_a_machine,
        pause,
        partition,
        cut_off_from_the_database,
        long_database_outage,
        *HARMLESS,
    )


async def soak(cluster, footprint, rounds, seed, sessions=6):
    """Return the counts of what was done, and of the faults that were found."""
    counts, may_go_on, is_over = Counter(sessions=sessions), asyncio.Event(), asyncio.Event()
    with ExitStack() as stack:
        outside, inbound = stack.enter_context(origin()), {name: cluster.proxy() for name in "abc"}
        for name, proxy in inbound.items():
            node = cluster.add(
                name, can_be_cut=True, node_url=f"http://127.0.0.1:{proxy.port}"
            ).wait_for_stock()
            proxy.ports.append(node.port)
        faults = Faults(cluster, inbound, footprint, seed)
        async with asyncio.timeout(TIME_LIMIT_S), AsyncClient(cluster.front.url, TOKEN) as client:
            await client.admin.set_policy("default", {"egress": [{"match": outside.place}]})
            users = []
            for number in range(sessions):
                async with AsyncClient(cluster.nodes[number % 3].url, TOKEN) as near:
                    made = await near.session()
                users.append(User(await client.get_session(made.id), number, outside.url, seed, counts))
            work = asyncio.gather(*(user.work(may_go_on, is_over) for user in users))
            for number, fault in enumerate(
                f for _ in range(rounds) for f in faults.random.sample(Faults.ALL, len(Faults.ALL))
            ):
                losses = counts["losses"]
                may_go_on.set()
                await asyncio.sleep(faults.random.uniform(2, 5))
                await fault(faults)
                await asyncio.sleep(3)
                # Every session then shows what this fault has cost it, before the next comes.
                may_go_on.clear()
                await asyncio.sleep(0)
                for user in users:
                    await user.is_between_cells.wait()
                for user in users:
                    for attempt in range(3):
                        await user.step(name := f"s{user.number}-check-{number}-{attempt}", 0)
                        if name in user.ok:
                            break
                    else:
                        counts["hung"] += 1
                counts[f"fault: {fault.__name__.replace('_', ' ')}"] += 1
                counts["lost in a clean move or a short outage"] += (counts["losses"] - losses) * (
                    fault in Faults.HARMLESS
                )
                print(
                    f"{fault.__name__}: {counts['losses'] - losses} sessions lost their variables", flush=True
                )
                for node in cluster.nodes:
                    footprint.note(node.sandboxes())
            is_over.set()
            may_go_on.set()
            await work
        runs = Counter(seen.path.lstrip("/") for seen in outside.seen)
    counts["run twice"] = sum(count > 1 for count in runs.values())
    counts["ended well but never ran"] = sum(not runs[name] for user in users for name in user.ok)
    return counts, {name: counts.pop(name, 0) for name in FAULTS}
