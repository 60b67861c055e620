"""The conformance suite, on the kubernetes backend under gVisor's RuntimeClass."""

import pytest

from interpreter import settings
from interpreter.sandbox.kubernetes import images
from interpreter.sandbox.provision import provision
from tests.sandbox.test_conformance import *  # noqa: F403
from tests.support.pods import sandbox_namespace  # noqa: F401

pytestmark = pytest.mark.kubernetes
_surveyed = {}


@pytest.fixture
def backend_name():
    return "kubernetes"


@pytest.fixture
async def backend(sandbox_namespace, tmp_path, monkeypatch):  # noqa: F811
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
