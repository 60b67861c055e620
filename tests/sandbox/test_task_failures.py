"""The backends' background tasks log an unexpected exception, finish their work and wake their waiters."""

import asyncio
import os
import signal
import socket
import subprocess
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from interpreter.sandbox import ownership
from interpreter.sandbox.docker import containers
from interpreter.sandbox.docker.sandbox import DockerSandbox
from interpreter.sandbox.runsc.folder import SandboxFolder
from interpreter.sandbox.runsc.sandbox import RunscSandbox

BUG = RuntimeError("a bug")


class MockEngine:
    def __init__(self):
        self.api, self.stats_semaphore = Mock(), asyncio.Semaphore()
        self.api.containers.return_value = [{"Labels": {containers.SANDBOX: "s"}}]

    async def call(self, work, *arguments, **options):
        return work(*arguments, **options)


def logged(caplog):
    return [record.exc_info[1] for record in caplog.records if record.exc_info]


async def until(condition):
    async with asyncio.timeout(5):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.fixture
async def container():
    """A sandbox on a mock engine, the engine, and the container's end of its stdio."""
    engine, (ours, theirs) = MockEngine(), socket.socketpair()
    sandbox = DockerSandbox("s", ours.detach(), engine, containers.Containers(engine, "owner"), Mock())
    with theirs:
        yield sandbox, engine, theirs
        await sandbox.destroy()


async def test_a_container_is_removed_in_the_end_though_its_removal_and_a_sweep_fail(
    container, caplog, monkeypatch
):
    sandbox, engine, _ = container
    monkeypatch.setattr(ownership, "_RETRY_S", 0)
    engine.api.remove_container.side_effect = [BUG, BUG, None]
    await sandbox.destroy()
    await until(lambda: engine.api.remove_container.call_count == 3)
    assert logged(caplog) == [BUG, BUG]


async def test_a_failed_measurement_is_logged_and_the_next_one_is_made(container, caplog):
    sandbox, engine, _ = container
    memory = {"usage": 7, "stats": {"active_file": 0, "inactive_file": 0}}
    engine.api.stats.side_effect = [BUG, *[{"memory_stats": memory}] * 100]
    await until(lambda: sandbox.memory_bytes() == 7)
    assert logged(caplog) == [BUG]


async def test_the_end_of_a_container_is_reported_though_asking_for_its_cause_fails(container, caplog):
    sandbox, engine, stdio = container
    engine.api.inspect_container.side_effect = BUG
    received = []
    sandbox.pipe.listen(received.append)
    stdio.close()
    await until(lambda: received == [b""])
    assert logged(caplog) == [BUG]


async def test_a_failed_step_of_a_runsc_removal_skips_no_other_and_leaves_no_launcher(tmp_path, caplog):
    folder = SandboxFolder(tmp_path / "s")
    folder.path.mkdir()
    # Unreadable, so that the folder's own removal finds no process to kill.
    folder.sentry_pid.touch()
    with ExitStack() as held:
        for path in (folder.stdin, folder.stdout, folder.stderr):
            os.mkfifo(path)
            held.callback(os.close, os.open(path, os.O_RDWR))
        metadata = Mock(
            **{"cgroup.use_spare_cpu_only.side_effect": BUG, "cgroup.memory_in_use.side_effect": OSError}
        )
        sandbox = RunscSandbox(folder, metadata, [], Mock())
        sandbox.launcher = held.enter_context(subprocess.Popen(["sleep", "60"]))
        held.callback(sandbox.launcher.kill)
        with pytest.raises(RuntimeError, match="a bug"):
            await asyncio.wait_for(sandbox.destroy(), 5)
        assert sandbox.launcher.returncode == -signal.SIGKILL
    assert not folder.path.exists()
    assert logged(caplog) == [BUG]
