"""Many sessions at once, while clients disconnect, kernels are killed, and the server is killed twice.

Each cell appends its name to a file in its workspace and prints it. That file is the truth about what ran,
against which every result and every session's event log is checked.
"""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import aiohttp

from tests.support.client import connect, printed, server_sent

HUNG_AFTER_S = 180
TIME_LIMIT_S = 1500
KERNEL_KILL_CHANCE = 0.01
CELL = """
import time
with open('ran', 'a') as file: file.write('{name}\\n')
for part in range(3): print('{name}', part, '.' * {padding}); time.sleep({pause})"""
FAULTS = ("lost", "run twice", "hung", "events missed or repeated")


async def persistently(attempt):
    """Try again while there is no server. The callers' time limits bound it."""
    while True:
        with suppress(aiohttp.ClientError, ConnectionError):
            if (outcome := await attempt()) is not None:
                return outcome
        await asyncio.sleep(0.2)


class Client:
    def __init__(self, box, seed, counts):
        self.box, self.random, self.counts = box, random.Random(seed), counts
        self.results, self.events = {}, []

    async def work(self, executions):
        follower = asyncio.create_task(self.follow())
        for number in range(executions):
            try:
                await asyncio.wait_for(self.run_cell(f"cell-{number}"), HUNG_AFTER_S)
            except TimeoutError:
                self.counts["hung"] += 1
            self.counts["executions"] += 1
        follower.cancel()
        await asyncio.wait([follower])

    async def follow(self):
        async def listen_briefly():
            async with self.box.socket(after=self.events[-1]["seq"] if self.events else 0) as socket:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.random.uniform(0.5, 10)):
                        async for message in socket:
                            self.events += [message.json()] if message.type is aiohttp.WSMsgType.TEXT else []
            self.counts["disconnects"] += 1

        await persistently(listen_briefly)

    async def run_cell(self, name):
        kills_kernel = self.random.random() < KERNEL_KILL_CHANCE
        padding, pause = (
            self.random.choice([0, 0, 100, 20_000]),
            0.3 if kills_kernel else self.random.choice([0, 0.01]),
        )
        body, key = {"code": CELL.format(name=name, padding=padding, pause=pause)}, {"Idempotency-Key": name}
        killing = asyncio.create_task(self.kill_kernel(name)) if kills_kernel else None

        async def wait_for_result():
            return (await self.box.request("POST", "/executions", body, headers=key)).expect(200)

        async def read_one_event():
            async with self.box.stream("POST", "/executions", body, **key) as response:
                await anext(server_sent(response), None)

        if dropped := self.random.choice([None, None, wait_for_result, read_one_event]):
            with suppress(TimeoutError, aiohttp.ClientError):
                await asyncio.wait_for(dropped(), self.random.uniform(0, 0.3))
            self.counts["disconnects"] += 1
        expected = "".join(f"{name} {part} {'.' * padding}\n" for part in range(3))
        self.results[name] = (await persistently(wait_for_result), expected)
        if killing:
            await killing

    async def kill_kernel(self, name):
        await asyncio.sleep(self.random.uniform(0, 0.6))
        body, key = {"argv": ["pkill", "-KILL", "-f", "python_kernel"]}, {"Idempotency-Key": f"kill-{name}"}
        response = await persistently(lambda: self.box.request("POST", "/commands", body, headers=key))
        self.counts["kernel kills"] += response.expect(200)["exit_code"] == 0

    async def audit(self):
        runs = Counter((await self.box.download("ran")).decode().split())
        self.events += await self.box.events(self.events[-1]["seq"] if self.events else 0)
        self.counts["events"] += len(self.events)
        self.counts["events missed or repeated"] += sum(e["seq"] != n for n, e in enumerate(self.events, 1))
        for name, (result, expected) in self.results.items():
            own = [event for event in self.events if event["execution_id"] == result["id"]]
            output = printed(result["outputs"])
            if result["status"] == "ok":
                is_sound = runs[name] > 0 and output == expected
            else:
                is_sound = result["cause"] == "kernel_exited" and expected.startswith(output)
                self.counts["ended by a kernel kill"] += 1
            endings = [event["status"] for event in own if event["type"] == "finished"]
            self.counts["lost"] += not (is_sound and printed(own) == output and endings == [result["status"]])
            self.counts["run twice"] += runs[name] > 1


async def watch_and_kill(server, counts, total, memory):
    """Samples the server's memory twelve times, and kills it after the fourth and the eighth."""
    for step in range(1, 13):
        while counts["executions"] < total * step // 12:
            await asyncio.sleep(0.05)
        memory.append(f"{server.resident_mb():.0f}")
        if step in (4, 8):
            server.kill()
            memory.append("(killed)")
            await asyncio.to_thread(server.start)
            counts["server kills"] += 1


async def soak(server, footprint, sessions, executions, seed):
    """Return the counts of what was done, and of the faults that were found."""
    counts, memory = Counter(sessions=sessions), []
    async with asyncio.timeout(TIME_LIMIT_S), connect(server) as api:
        boxes = [await api.create() for _ in range(sessions)]
        clients = [Client(box, f"{seed}-{number}", counts) for number, box in enumerate(boxes)]
        footprint.note(server.sandboxes())
        shares = [len(range(number, executions, sessions)) for number in range(sessions)]
        work = (client.work(share) for client, share in zip(clients, shares, strict=True))
        await asyncio.gather(watch_and_kill(server, counts, executions, memory), *work)
        footprint.note(server.sandboxes())
        for client in clients:
            await client.audit()
            await client.box.request("DELETE")
    print(f"The server's memory in MB, after each twelfth of the executions: {' '.join(memory)}\n")
    return counts, {name: counts.pop(name, 0) for name in FAULTS}
