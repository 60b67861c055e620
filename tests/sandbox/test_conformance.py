"""What every backend must do. These use only the Backend contract and the link.

The in-memory backend confines nothing, and is held to all the other checks.
"""

import asyncio
import secrets
import sys
import tempfile
import threading
from contextlib import suppress

import psutil
import pytest

from interpreter import settings
from interpreter.models import Limits
from interpreter.sandbox.contract import CannotRestore, SandboxError
from interpreter.sandbox.journal import CommandOutput, JobEnded
from interpreter.sandbox.origin import this_cpu
from interpreter.sandbox.provision import provision
from interpreter.sandbox.supervisor import Binding, EmptyReply, LinkLost, Refused, Supervisor
from tests.fakes.backend import FakeBackend
from tests.support import docker
from tests.support.client import eventually
from tests.support.server import ASSETS

LIMITS = Limits(memory_mb=256, cpus=0.5, pids=40, disk_mb=8)


pytestmark = [pytest.mark.every_backend, pytest.mark.quick]


@pytest.fixture
async def backend(backend_name, server, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "host-secret")
    if backend_name == "memory":
        ready = FakeBackend()
    else:
        chosen = settings.load(backend=backend_name, assets_dir=ASSETS)
        ready = provision(chosen, tmp_path / "sandboxes", print)
    yield ready
    for sandbox_id in ready.sandbox_ids():
        await ready.remove(sandbox_id)
    await ready.clear_staging()


class Guest:
    def __init__(self, sandbox):
        self.sandbox = sandbox

    async def bind(self, *, resuming=False, **changes):
        self.supervisor = Supervisor(self.sandbox.pipe, timeout_s=30)
        binding = Binding.from_limits(LIMITS, session="s", env={}, grace_s=1, start_timeout_s=30)
        await self.supervisor.bind(binding.model_copy(update=changes), resuming=resuming)
        return self

    async def begin(self, script, job=None):
        job = job or secrets.token_hex(4)
        call = {"argv": ["bash", "-c", script], "cwd": None, "env": {}, "keep_stdin_open": False}
        await self.supervisor.call(
            "run_command", {**call, "job": job, "timeout_s": 60}, EmptyReply, parts=[b""]
        )
        return job

    async def output(self, job):
        text = ""
        while not (isinstance(entry := await self.supervisor.next_entry(), JobEnded) and entry.job == job):
            if isinstance(entry, CommandOutput) and entry.job == job:
                text += entry.text
        return text.strip()

    async def shell(self, script):
        return await self.output(await self.begin(script))

    async def python(self, code):
        return await self.shell(f"python - <<'END'\n{code}\nEND")


@pytest.fixture
async def start(backend):
    guests = []

    async def start_one(checkpoint=None, **changes):
        way, source = (
            (backend.restore, checkpoint) if checkpoint else (backend.start, backend.find_image("default"))
        )
        guests.append(Guest(await way(secrets.token_hex(8), source, LIMITS)))
        return await guests[-1].bind(**changes)

    yield start_one
    for guest in guests:
        await guest.supervisor.close()
        await guest.sandbox.destroy()


async def test_code_runs_on_gvisor_unprivileged(start):
    guest = await start()
    assert "gVisor" in await guest.shell("dmesg")
    assert await guest.shell("id") == "uid=1000(user) gid=1000(user) groups=1000(user)"
    assert set((await guest.shell("awk '/Cap(Inh|Prm|Eff)/ {print $2}' /proc/self/status")).split()) == {
        "0" * 16
    }
    assert await guest.python("import ctypes; print(ctypes.CDLL(None).prctl(39, 0, 0, 0, 0))") == "1"
    assert await guest.shell("find /usr/bin /usr/sbin -perm /6000") == ""


async def test_only_size_limited_mounts_can_be_written(start):
    guest = await start()
    assert "Read-only file system" in await guest.shell("touch /var/probe/x")
    assert await guest.shell("touch /var/tmp/x; ls /tmp/x") == "/tmp/x"
    for folder in ("/usr", "/opt/cellblock", "/dev", "/sys"):
        assert "cannot touch" in await guest.shell(f"touch {folder}/x")
    assert await guest.shell("find /sys /etc /dev -type f,d -writable -not -path /dev/shm 2>/dev/null") == ""
    assert await guest.shell("cp /bin/echo /workspace; ./echo runs; rm echo") == "runs"
    for folder, size_mb in (("/workspace", 8), ("/tmp", 8), ("/dev/shm", 8), ("/run", 16)):
        assert await guest.shell(f"head -c {size_mb - 1}M /dev/zero > {folder}/a") == ""
        assert "No space left" in await guest.shell(f"head -c 2M /dev/zero > {folder}/b")


async def test_nothing_of_the_hosts_network_files_or_environment_is_there(start):
    guest = await start()
    connections = []
    listener = await asyncio.start_server(lambda *ends: connections.append(ends), "127.0.0.1", 0)
    async with listener:
        port = listener.sockets[0].getsockname()[1]
        assert "Connection refused" in await guest.shell(f"echo > /dev/tcp/127.0.0.1/{port}")
    assert connections == []
    assert await guest.python("import socket; print([name for _, name in socket.if_nameindex()])") == "['lo']"
    assert "host-secret" not in await guest.shell("env; cat /proc/*/environ")
    with tempfile.NamedTemporaryFile() as host_file:
        assert await guest.shell(f"test -e {host_file.name} -o -e {ASSETS}; echo $?") == "1"
    assert await guest.shell("grep -sv -e 'nameserver 127.0.0.1$' -e ^options /etc/resolv.conf") == ""
    assert str(ASSETS) not in await guest.shell(
        "cat /proc/mounts /proc/self/mountinfo /proc/1/cmdline /usr/local/bin/pip"
    )
    assert await guest.shell("hostname; getent hosts sandbox | head -c 9") == "sandbox\n127.0.0.1"


async def test_the_cpu_is_capped(start):
    code = """
import time
start = last = time.monotonic(); held = 0
while (now := time.monotonic()) < start + 2:
    held += now - last if now - last > .0001 else 0
    last = now
print(held / 2)"""
    assert float(await (await start()).python(code)) > 0.35


async def test_the_memory_that_it_costs_follows_what_is_in_use(start):
    guest = await start()
    code = "import os, time; block = b'x' * (150 << 20)\nwhile not os.path.exists('free'): time.sleep(.05)"
    await guest.begin(f'python -c "{code}"')
    await eventually(lambda: guest.sandbox.memory_bytes() > 150 << 20)
    await guest.shell("touch free")
    await eventually(lambda: guest.sandbox.memory_bytes() < 150 << 20)


async def test_the_host_caps_memory_even_if_the_supervisor_does_not(backend, start):
    assert backend.capabilities.host_caps
    guest, neighbour = await start(memory_mb=10**6), await start()
    await eventually(lambda: 10 << 20 < guest.sandbox.memory_bytes() < 200 << 20)
    await neighbour.python("import time\nwhile time.process_time() < 1: pass")
    await eventually(lambda: 900 < neighbour.sandbox.usage().cpu_ms < 60_000)
    with pytest.raises(LinkLost):
        await guest.python("blocks = [b'x' * 10**7 for _ in range(150)]")
    assert guest.sandbox.reached_memory_cap()
    assert await neighbour.shell("echo alive") == "alive"


@pytest.mark.also_in_memory
async def test_a_sandbox_is_adopted_and_a_repeated_job_runs_once(backend, start):
    first = await start()
    job = await first.begin("echo ran >> count; sleep .5; cat count")
    await first.supervisor.close()
    first.sandbox.pipe.close()

    second = await Guest(await backend.adopt(first.sandbox.id)).bind(resuming=True)
    await second.begin("echo ran >> count", job)
    assert await second.output(job) == "ran"
    await second.begin("echo ran >> count", job)
    assert await second.shell("cat count") == "ran"
    await second.supervisor.close()
    with pytest.raises(Refused, match="another session"):
        await second.bind(resuming=True, session="other")
    await second.supervisor.close()
    await second.sandbox.destroy()


@pytest.mark.also_in_memory
async def test_a_checkpoint_restores_many_times_and_its_original_goes_on(backend, start):
    original = await start()
    await original.shell("echo before > file")
    if not backend.capabilities.saves_memory:
        with pytest.raises(SandboxError):
            await original.sandbox.checkpoint()
        with pytest.raises(CannotRestore):
            backend.stage("origin")
        assert await original.shell("cat file") == "before"
        return
    await original.supervisor.quiesce()
    checkpoint = await original.sandbox.checkpoint()
    await original.bind(resuming=True)
    for guest in (original, await start(checkpoint), await start(backend.find_staged(checkpoint.id))):
        assert await guest.shell("echo after >> file; cat file") == "before\nafter"
    await checkpoint.discard()
    assert backend.find_staged(checkpoint.id) is None
    assert await guest.shell("echo alive") == "alive"


@pytest.mark.also_in_memory
async def test_a_frozen_sandbox_answers_when_it_is_thawed(backend, start):
    guest = await start()
    guest.sandbox.freeze()
    await asyncio.sleep(0.2)
    answer = asyncio.create_task(guest.shell("echo thawed"))
    if backend.capabilities.freezes:
        await asyncio.sleep(1)
        assert not answer.done()
    guest.sandbox.thaw()
    assert await answer == "thawed"
    guest.sandbox.freeze()


@pytest.mark.also_in_memory
async def test_removal_ends_the_pipe_and_leaves_nothing(backend, start):
    guest = await start()
    assert backend.sandbox_ids() == [guest.sandbox.id]
    await backend.remove(guest.sandbox.id)
    with pytest.raises(LinkLost):
        await guest.supervisor.next_entry()
    assert backend.sandbox_ids() == []
    await backend.remove(guest.sandbox.id)
    with pytest.raises(SandboxError):
        await backend.adopt(guest.sandbox.id)


@pytest.mark.parametrize("delay_s", [0, 0.02, 0.1])
@pytest.mark.also_in_memory
async def test_it_can_be_destroyed_while_it_starts(backend, backend_name, delay_s):
    sandbox = await backend.start(secrets.token_hex(8), backend.find_image("default"), LIMITS)
    await asyncio.sleep(delay_s)
    names = {
        sandbox.id,
        *([docker.client().containers.get(f"cellblock-{sandbox.id}").id] if backend_name == "docker" else []),
    }
    await asyncio.gather(sandbox.destroy(), sandbox.destroy())
    await assert_gone(backend, *names)


async def test_it_can_be_destroyed_while_it_is_saved(backend, start):
    guest = await start()
    await guest.supervisor.quiesce()
    # Frozen, it cannot finish first.
    guest.sandbox.freeze()
    saving = asyncio.create_task(guest.sandbox.checkpoint())
    await eventually(lambda: saving.done() or processes_naming("checkpoint", guest.sandbox.id))
    await guest.sandbox.destroy()
    with pytest.raises(SandboxError):
        await saving
    await assert_gone(backend, guest.sandbox.id)


@pytest.mark.also_in_memory
async def test_it_can_be_destroyed_while_it_is_restored_and_the_checkpoint_still_serves(backend, start):
    if not backend.capabilities.saves_memory:
        assert backend.find_staged("any") is None
        return
    original = await start()
    await original.supervisor.quiesce()
    checkpoint = await original.sandbox.checkpoint()
    await original.sandbox.destroy()
    sandbox = await backend.restore(secrets.token_hex(8), checkpoint, LIMITS)
    await sandbox.destroy()
    await assert_gone(backend, sandbox.id)
    assert await (await start(checkpoint)).shell("echo alive") == "alive"


async def assert_gone(backend, *names):
    assert backend.sandbox_ids() == []
    await eventually(lambda: not any(map(processes_naming, names)), within_s=20)


def processes_naming(*words):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * ({*words} <= {*process.cmdline()})
    return found


@pytest.mark.also_in_memory
async def test_a_broken_image_ends_the_pipe_or_fails_the_start(backend):
    image = backend.find_image("default").model_copy(update={"digest": "0" * 64})
    guest = None
    with pytest.raises((SandboxError, LinkLost)):
        guest = Guest(await backend.start(secrets.token_hex(8), image, LIMITS))
        await guest.bind()
    if guest:
        await guest.supervisor.close()
        await guest.sandbox.destroy()
    assert backend.sandbox_ids() == []


@pytest.fixture
def blocking_calls():
    """Notes each process started, folder removed, and cgroup or /proc file opened on the event loop."""
    seen, loop_thread, is_watching = [], threading.get_ident(), [True]

    def hook(event, arguments):
        if is_watching and threading.get_ident() == loop_thread:
            is_of_the_kernel = event == "open" and str(arguments[0]).startswith(("/sys/fs/cgroup", "/proc/"))
            if is_of_the_kernel or event in ("subprocess.Popen", "shutil.rmtree", "os.rmdir"):
                seen.append((event, arguments[0]))

    sys.addaudithook(hook)
    yield seen
    # A hook cannot be removed.
    is_watching.clear()


async def test_nothing_in_a_sandboxs_life_blocks_the_event_loop(backend, start, blocking_calls):
    # It is read once for the whole process.
    await asyncio.to_thread(this_cpu)
    blocking_calls.clear()
    guest = await start()
    sandbox = guest.sandbox
    sandbox.use_spare_cpu_only(True)
    sandbox.use_spare_cpu_only(False)
    await eventually(lambda: sandbox.memory_bytes() and sandbox.usage().cpu_ms)
    sandbox.freeze()
    sandbox.thaw()
    assert not sandbox.reached_memory_cap()
    assert backend.host_memory_bytes() > 0
    if backend.capabilities.saves_memory:
        await guest.supervisor.quiesce()
        checkpoint = await sandbox.checkpoint()
        await (await start(checkpoint)).sandbox.destroy()
        await checkpoint.discard()
    await guest.supervisor.close()
    sandbox.pipe.close()
    await (await backend.adopt(sandbox.id)).destroy()
    await backend.clear_staging()
    assert blocking_calls == []
