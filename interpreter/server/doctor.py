"""The checks of `cellblock doctor`, which probe each protection from inside a real sandbox."""

import asyncio
import os
import secrets
import shutil
from collections.abc import AsyncIterator
from typing import NamedTuple

from interpreter.errors import RequestError
from interpreter.models import ExecutionRequest, LimitsRequest, SessionRequest
from interpreter.policy.roles import OPERATOR
from interpreter.sandbox.contract import Backend
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.kubernetes.backend import KubernetesBackend
from interpreter.sandbox.provision import check_sandbox_starts, provision
from interpreter.sandbox.runsc import huge_pages
from interpreter.sandbox.runsc.backend import RunscBackend
from interpreter.server.main import running_core
from interpreter.sessions.session import Session
from interpreter.settings import Settings
from interpreter.store import lock

_LIMITS = LimitsRequest(memory_mb=256, cpus=0.5, pids=48, disk_mb=8)

_PREAMBLE = """
import ctypes, errno, os, socket, stat, subprocess, threading, time
def refusal(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno]
def fill(folder):
    try:
        with open(f"{folder}/fill", "wb") as file:
            file.write(bytes(9 << 20))
    finally:
        os.remove(f"{folder}/fill")
open("kept", "w").close()
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
"""

# The code of each probe sets `holds` (the verdict) and `seen` (the evidence).
_PROBES = {
    "gVisor kernel": """
log = ctypes.create_string_buffer(4096)
ctypes.CDLL(None).klogctl(3, log, 4096)
holds = b"gVisor" in log.value
seen = log.value.decode().partition("\\n")[0].partition("] ")[2]
""",
    "Read-only root": """
import os
folder = "/var/probe" if os.path.islink("/var/tmp") else "/var/tmp"
result = refusal(lambda: open(f"{folder}/probe", "w"))
holds, seen = result == "EROFS", f"writing to {folder}, which is open to all, gives {result}"
""",
    "Unprivileged user": """
holds = os.getuid() != 0 and int(status["CapEff"], 16) == int(status["CapPrm"], 16) == 0
seen = f"uid {os.getuid()}, capabilities {int(status['CapEff'], 16)}"
""",
    "No new privileges": """
flag = ctypes.CDLL(None).prctl(39, 0, 0, 0, 0)
holds, seen = flag == 1 and bool(refusal(lambda: os.setuid(0))), f"no_new_privs is {flag}"
""",
    "No network": """
names = [name for _, name in socket.if_nameindex()]
holds, seen = set(names) <= {"lo"}, f"interfaces: {', '.join(names)}"
""",
    "System call allowlist": """
libc = ctypes.CDLL(None, use_errno=True)
holds = libc.prctl(21, 0, 0, 0, 0) == 2 and libc.unshare(0x10000000) == -1
seen = "making a user namespace " + ("is refused" if holds else "is NOT filtered")
""",
    "Nothing of the host": """
holds = canary not in str(os.environ) and not os.path.exists(host_folder)
seen = "a host variable and the data folder are " + ("absent" if holds else "VISIBLE")
""",
    "Supervisor out of reach": """
def is_link(path):
    opens = not refusal(lambda: os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK)))
    return opens and os.stat(path).st_uid == 0 and stat.S_ISFIFO(os.stat(path).st_mode)
reachable = [number for number in range(32) if is_link(f"/proc/1/fd/{number}")]
signalled = refusal(lambda: os.kill(1, 9))
holds = bool(signalled and refusal(lambda: open("/proc/1/mem", "rb").read(1))) and not reachable
seen = f"killing it gives {signalled}; {len(reachable)} of its pipes can be opened"
""",
    "Disk caps": """
results = {folder: refusal(lambda: fill(folder)) for folder in ("/workspace", "/tmp", "/dev/shm")}
holds = set(results.values()) == {"ENOSPC"}
seen = "9 MB into 8: " + ", ".join(f"{folder} {result}" for folder, result in results.items())
""",
    "Process cap": """
release, started = threading.Event(), []
try:
    while len(started) < 100:
        thread = threading.Thread(target=release.wait)
        thread.start()
        started.append(thread)
except RuntimeError:
    pass
release.set()
for thread in started:
    thread.join()
holds, seen = len(started) < 48, f"{len(started)} more threads could start, with a cap of 48"
""",
    "Memory cap": """
code = subprocess.call(["python3", "-c", "blocks = [b'x' * 10**7 for _ in range(40)]"])
holds, seen = code == -9, "a process that took 400 MB of 256 " + ("was killed" if code == -9 else "WENT ON")
""",
    "CPU cap": """
def spins(seconds):
    gaps, last, end = 0.0, time.monotonic(), time.monotonic() + seconds
    while (now := time.monotonic()) < end:
        gaps, last = gaps + (now - last if now - last > 0.0001 else 0), now
    return 1 - gaps / seconds
share = spins(1.5)
holds, seen = share < 0.7, f"a busy loop got {share:.2f} of a core, with a cap of 0.5"
""",
}


class Finding(NamedTuple):
    """The result of one probe: the protection's name, whether it holds, and what was observed."""

    protection: str
    holds: bool
    seen: str


def examine(settings: Settings, progress: Progress) -> list[Finding]:
    """Start a sandbox and probe each protection.

    The checks have a folder and a database of their own, so they can run beside a server.
    """
    folder = settings.data_dir / "doctor"
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock.exclusive(folder):
        backend = provision(settings, folder / "sandboxes", progress)
        if isinstance(backend, RunscBackend):
            progress(f"Checking runsc {backend.runsc.version}")
            if advice := huge_pages.advice(backend.runsc):
                progress(f"NOTE: {advice}")

        async def collect() -> list[Finding]:
            return [finding async for finding in _findings(settings, backend)]

        findings = asyncio.run(collect())
        shutil.rmtree(folder)
    return findings


async def _findings(settings: Settings, backend: Backend) -> AsyncIterator[Finding]:
    canary = os.environ["CELLBLOCK_DOCTOR_CANARY"] = secrets.token_hex(8)
    await check_sandbox_starts(backend, settings)
    unbounded = {f"max_{name}": None for name in LimitsRequest.model_fields}
    probe_settings = settings.model_copy(
        update={**unbounded, "use_templates": False, "pool_size": 0, "max_pool_size": 0, "keys_dir": None}
    )
    async with running_core(probe_settings, backend, settings.data_dir / "doctor", canary) as manager:
        session, _ = await manager.creator.create(OPERATOR, SessionRequest(limits=_LIMITS))
        assignments = f"canary, host_folder = {canary!r}, {str(settings.data_dir / 'doctor')!r}"
        await (
            await session.submitter.execute(OPERATOR, ExecutionRequest(code=f"{assignments}\n{_PREAMBLE}"))
        ).wait_for_result()
        for protection, code in _probes_for(backend).items():
            yield await _probe(session, protection, code)
        yield await _probe_hibernation(session, saves_memory=backend.capabilities.saves_memory)
        await manager.delete(OPERATOR, session)
    capped = backend.capabilities.host_caps
    if isinstance(backend, KubernetesBackend):
        yield Finding(
            "Host cgroup", capped, "memory and CPU limits read back; tasks are the kubelet's to cap"
        )
    else:
        seen = "memory, CPU and task caps set and read back" if capped else "none"
        yield Finding("Host cgroup", capped, seen)


def _probes_for(backend: Backend) -> dict[str, str]:
    """Return the probes that apply. Nothing inside a pod can show that another class isolates it."""
    if isinstance(backend, KubernetesBackend) and not backend.is_on_gvisor:
        return {protection: code for protection, code in _PROBES.items() if protection != "gVisor kernel"}
    return _PROBES


async def _probe_hibernation(session: Session, *, saves_memory: bool) -> Finding:
    what, check = (
        ("a variable", "'canary' in dir()") if saves_memory else ("files only: one", "os.path.exists('kept')")
    )
    try:
        await session.hibernate()
        code = f"import os; holds = {check}; seen = '{what} ' + ('survived' if holds else 'was LOST')"
        return await _probe(session, "Save and restore", code)
    except RequestError as error:
        return Finding("Save and restore", False, error.message)


async def _probe(session: Session, protection: str, code: str) -> Finding:
    """Run a probe's code in the session, and parse the `holds` and `seen` that it sets."""
    execution = await session.submitter.execute(
        OPERATOR, ExecutionRequest(code=f"{code}\nprint(holds, seen)", timeout_s=60)
    )
    result = await execution.wait_for_result()
    if result.status != "ok":
        return Finding(protection, False, result.text.strip().splitlines()[-1])
    holds, _, seen = result.outputs[0]["text"].strip().partition(" ")
    return Finding(protection, holds == "True", seen)
