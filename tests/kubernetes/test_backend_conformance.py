"""The conformance suite, on the kubernetes backend under gVisor's RuntimeClass."""

import asyncio
import secrets

import pytest

from interpreter import settings
from interpreter.sandbox.kubernetes import images
from interpreter.sandbox.provision import provision
from tests.sandbox.test_conformance import *  # noqa: F403
from tests.sandbox.test_conformance import LIMITS
from tests.support.client import eventually
from tests.support.pods import processes_of

pytestmark = pytest.mark.kubernetes
_surveyed = {}


@pytest.fixture
def backend_name():
    return "kubernetes"


@pytest.fixture
async def backend(sandbox_namespace, tmp_path, monkeypatch):
    async def survey_once(launcher, name, *arguments, survey=images.survey):
        """A survey costs a pod, and would find the same for each test."""
        if name not in _surveyed:
            _surveyed[name] = await survey(launcher, name, *arguments)
        return _surveyed[name]

    monkeypatch.setenv("HOST_SECRET", "host-secret")
    monkeypatch.setattr(images, "survey", survey_once)
    ready = provision(settings.load(**sandbox_namespace.settings), tmp_path / "sandboxes", print)
    yield ready
    for sandbox_id in ready.sandbox_ids():
        await ready.remove(sandbox_id)
    assert sandbox_namespace.pods_of(tmp_path) == {}


@pytest.mark.parametrize("delay_s", [0, 0.02, 0.1])
async def test_a_start_that_is_cancelled_leaves_no_pod(backend, sandbox_namespace, tmp_path, delay_s):
    starting = asyncio.create_task(backend.start(secrets.token_hex(8), backend.find_image("default"), LIMITS))
    await asyncio.sleep(delay_s)
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert (backend.sandbox_ids(), sandbox_namespace.pods_of(tmp_path)) == ([], {})


async def test_destroying_it_ends_its_processes(backend, sandbox_namespace):
    sandbox = await backend.start(secrets.token_hex(8), backend.find_image("default"), LIMITS)
    processes = processes_of(sandbox_namespace.name, sandbox.id)
    assert processes
    await asyncio.gather(sandbox.destroy(), sandbox.destroy())
    await eventually(lambda: not any(process.is_running() for process in processes))
