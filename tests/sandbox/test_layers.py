"""The workspace's index and its layers on gVisor, whose inotify, /proc and checkpoints are its own."""

import asyncio
import json
import random
from pathlib import Path

from interpreter.sandbox.journal import JobEnded
from tests.kernels.workspaces import pack, unpack
from tests.sandbox.test_conformance import backend, start
from tests.support import trees

__all__ = ["backend", "start"]

TREES = Path(trees.__file__).read_text()
# A process that stays, and runs what it is sent, so that its files stay open and mapped.
RESIDENT = """
mkfifo /tmp/in /tmp/out
setsid python -c '
import ctypes, mmap, os
while True:
    exec(open("/tmp/in").read())
    open("/tmp/out", "w").close()
' >/dev/null 2>&1 &
"""


async def describe(guest):
    return json.loads(await guest.python(f"{TREES}\nimport json; print(json.dumps(describe('/workspace')))"))


async def in_resident(guest, code):
    assert await guest.shell(f"cat >/tmp/in <<'END'\n{code}\nEND\ncat /tmp/out") == ""


async def changes_of(guest, script):
    job = await guest.begin(script)
    while not (isinstance(entry := await guest.supervisor.next_entry(), JobEnded) and entry.job == job):
        pass
    assert entry.files_complete
    return {change.path: change.change for change in entry.files}


async def copy_of(guest, start):
    position = guest.supervisor.journal.position
    await guest.supervisor.quiesce()
    checkpoint = await guest.sandbox.checkpoint()
    await guest.supervisor.close()
    return await start(checkpoint, position=position)


async def test_a_chain_gives_back_the_tree_across_a_checkpoint(start):
    guest, chance, chain = await start(), random.Random(14), []
    for number in range(5):
        steps = [(chance.choice(sorted(trees.OPERATIONS)), *chance.sample(range(20), 3)) for _ in range(60)]
        job = await guest.begin(
            f"python - <<'END'\n{TREES}\nfor step in {steps!a}: apply('/workspace', *step)\nEND"
        )
        chain.append(await pack(guest.supervisor, f"{number}", f"{number - 1}", in_background=True))
        assert await guest.output(job) == ""
        if number == 2:
            guest = await copy_of(guest, start)
    chain.append(await pack(guest.supervisor, "last", f"{number}"))
    assert [layer.packed.is_whole for layer in chain] == [True] + [False] * 5
    assert chain[-1].packed.left_out == 0
    fresh = await start()
    await unpack(fresh.supervisor, *chain, label="last")
    assert await describe(fresh) == await describe(guest) != {}
    assert (await pack(fresh.supervisor, "", "last")).packed.is_empty


async def test_a_write_through_mmap_is_in_the_next_increment(start):
    guest = await start()
    await guest.shell(f"echo before >data; {RESIDENT}")
    read_only = "ctypes.CDLL(None).mprotect(ctypes.byref(ctypes.c_char.from_buffer(m)), 4096, mmap.PROT_READ)"
    endings = [
        "",
        "m.close()",
        "f.close()",
        "m.close(); f.close()",
        f"f.close(); os.closerange(3, 99); {read_only}",
    ]
    for number, ending in enumerate(endings):
        await in_resident(guest, "m = None; f = open('data', 'r+b')")
        await pack(guest.supervisor, "1")
        assert (await pack(guest.supervisor, "2", "1")).packed.is_empty
        await in_resident(guest, f"m = mmap.mmap(f.fileno(), 0); m[:6] = b'after{number}'; {ending}")
        assert b"after%d" % number in (await pack(guest.supervisor, "3", "1")).data, ending
        assert (await pack(guest.supervisor, "4", "3")).packed.is_empty


async def test_an_increment_is_applied_to_older_memory_and_mappings_go_on(start):
    guest = await start()
    await guest.shell(
        f"mkdir -p fixed/sub; echo 1 | tee data kind fixed/sub/x; chmod -R a-w fixed; {RESIDENT}"
    )
    await in_resident(guest, "f = open('data', 'r+b'); m = mmap.mmap(f.fileno(), 0)")
    await pack(guest.supervisor, "1")
    position = guest.supervisor.journal.position
    await guest.supervisor.quiesce()
    checkpoint = await guest.sandbox.checkpoint()
    await guest.supervisor.close()
    newer, older = await start(checkpoint, position=position), await start(checkpoint, position=position)
    script = (
        "echo 2 >>data; rm kind; mkdir kind; chmod -R u+w fixed; rm -r fixed/sub; >fixed/sub; chmod a-w fixed"
    )
    assert await changes_of(newer, script) == {
        "data": "modified",
        "kind": "deleted",
        "fixed/sub": "created",
        "fixed/sub/x": "deleted",
    }
    await unpack(older.supervisor, await pack(newer.supervisor, "2", "1"), label="2")
    assert await describe(older) == await describe(newer)
    await in_resident(older, "m[:1] = b'3'")
    assert await older.shell("cat data") == "3\n2"
    assert (await pack(older.supervisor, "3", "2")).names == ["data"]


async def test_what_the_user_cannot_read_is_left_out_until_it_can(start):
    guest = await start()
    await guest.shell("mkdir shut; echo 1 | tee secret shut/inner; mkfifo pipe; chmod 0 secret shut")
    assert (await pack(guest.supervisor, "1")).packed == (True, False, 2)
    assert (await pack(guest.supervisor, "2", "1")).packed == (False, True, 2)
    await guest.shell("chmod 700 secret shut")
    layer = await pack(guest.supervisor, "3", "1")
    assert (layer.packed, layer.names) == ((False, False, 0), ["secret", "shut", "shut/inner"])


async def test_new_files_are_reported_in_a_workspace_of_many(start):
    guest = await start()
    await guest.python("import os\nfor n in range(21_000): os.mknod(str(n))")
    assert await changes_of(guest, "true") == {}
    assert await changes_of(guest, "mkdir -p a/b; echo >a/b/new; rm 7") == {
        "a/b/new": "created",
        "7": "deleted",
    }


async def test_a_pack_is_no_activity_and_one_that_is_abandoned_allows_a_checkpoint(start):
    guest, is_stalled = await start(), asyncio.Event()
    await pack(guest.supervisor, "1")
    await guest.shell("head -c 4M /dev/urandom >big")

    async def stall(_):
        is_stalled.set()
        await asyncio.Event().wait()

    packing = asyncio.create_task(pack(guest.supervisor, "2", "1", in_background=True, on_part=stall))
    await is_stalled.wait()
    assert await guest.supervisor.is_idle()
    assert await guest.shell("echo served") == "served"
    packing.cancel()
    await asyncio.wait([packing])
    guest = await copy_of(guest, start)
    assert (await pack(guest.supervisor, "3", "1")).names == ["big"]
