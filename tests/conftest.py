import fcntl
import json
import os
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import hypothesis
import pytest

from interpreter.errors import SetupError
from interpreter.sandbox.runsc.delegation import claim_cgroup
from tests.support.client import SMALL, connect
from tests.support.server import Server

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=150, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_configure():
    # Under cgroup v2 this may start pytest again, in a scope where its servers can make cgroups.
    try:
        claim_cgroup(allow_uncapped=False, progress=print)
    except SetupError as error:
        pytest.exit(str(error), returncode=1)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("first") is None)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The first start on a machine obtains runsc and builds the image."""
    # Tests that run side by side starve each other, and a starved kernel can miss the default grace.
    settings = {"cors_origins": "https://chat.example", "stop_grace_s": 8, "busy_wait_s": 60}
    stock = {"pool_size": 1, "hibernate_after_s": 10**5, "limits_profiles": json.dumps([SMALL])}
    running = Server(tmp_path_factory.mktemp("server"), **settings, **stock)
    # The workers of one run take their templates from whichever was first.
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / "first-server"
    with ExitStack() as stack:
        with shared.open("a+") as first:
            fcntl.flock(first, fcntl.LOCK_EX)
            if data_dir := shared.read_text():
                running.copy_templates_from(Server(base, Path(data_dir)))
            else:
                stack.enter_context(running).wait_for_stock()
                first.write(str(running.data_dir))
        yield stack.enter_context(running) if data_dir else running
    assert running.errors() == []
    assert running.sandboxes() == running.staged() == []


@pytest.fixture
async def api(server):
    async with connect(server) as client:
        yield client
        # Even an idle sandbox takes CPU from the tests that follow.
        for session in (await client.request("GET", "/v1/sessions")).json["items"]:
            if session["name"] not in ("shared", "interrupted"):
                await client.request("DELETE", f"/v1/sessions/{session['id']}")


@pytest.fixture
async def box(api):
    """A session of its own, with 512 MB."""
    return await api.create(limits=SMALL)


@pytest.fixture
async def shared(api):
    """A session for tests that neither damage it nor mind what others have left in it."""
    return await api.create(name="shared")


@pytest.fixture
async def own_server(server, tmp_path):
    """Starts a server with other settings, or one that the test will kill. Gives its client."""
    async with AsyncExitStack() as stack:

        async def start(before_start=lambda server: None, **settings):
            own = Server(tmp_path, **{"pool_size": 0, **settings})
            if settings.get("use_templates") is None:
                own.copy_templates_from(server)
            before_start(own)
            return await stack.enter_async_context(connect(stack.enter_context(own)))

        yield start
