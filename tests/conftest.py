import fcntl
import json
import os
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import hypothesis
import pytest

from interpreter import Client
from interpreter.errors import SetupError
from interpreter.sandbox.runsc.delegation import claim_cgroup
from tests.fakes.clock import movable_clock
from tests.fakes.server import MemoryServer
from tests.support import docker, kubernetes, runsc
from tests.support.client import SMALL, connect
from tests.support.company import new_company
from tests.support.origin import AUTHORITY, origin
from tests.support.pods import sandbox_namespace, whole_image  # noqa: F401
from tests.support.provider import Realm, provider
from tests.support.server import COMMAND, TOKEN, Server, environment
from tests.support.tenants import new_tenant
from tests.support.tls import tls_settings

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=150, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--require-docker", action="store_true", help="fail where the Docker tests cannot run")
    parser.addoption("--require-kubernetes", action="store_true", help="likewise for the Kubernetes tests")
    parser.addoption("--thorough", action="store_true", help="also run the tests that CI has no time for")


def pytest_configure(config):
    # The shell may name the developer's own server, as after pasting the lines that `make serve` prints.
    wanted = environment(operator_token=None)
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted)
    # Under cgroup v2 this may start pytest again, in a scope where its servers can make cgroups.
    try:
        claim_cgroup(allow_uncapped=False, progress=print)
    except SetupError as error:
        pytest.exit(str(error), returncode=1)
    if config.getoption("--require-docker") and docker.why_left_out():
        pytest.exit(f"The Docker tests cannot run. {docker.why_left_out()}.", returncode=1)
    if config.getoption("--require-kubernetes") and kubernetes.why_left_out():
        pytest.exit(f"The Kubernetes tests cannot run. {kubernetes.why_left_out()}.", returncode=1)


def pytest_generate_tests(metafunc):
    if "backend_name" in metafunc.fixturenames and metafunc.definition.get_closest_marker("every_backend"):
        backends = ["runsc", pytest.param("docker", marks=pytest.mark.docker)]
        # The conformance suite has a module of its own there.
        if "backend" not in metafunc.fixturenames:
            backends.append(pytest.param("kubernetes", marks=[pytest.mark.kubernetes, pytest.mark.thorough]))
        if metafunc.definition.get_closest_marker("also_in_memory"):
            backends.append(pytest.param("memory", marks=pytest.mark.in_memory))
        metafunc.parametrize("backend_name", backends)


def is_thorough(item):
    marks = (mark.kwargs.get("on", "thorough") for mark in item.iter_markers("thorough"))
    return any(map(item.get_closest_marker, marks))


def is_left_out(item):
    if item.get_closest_marker("docker") and docker.why_left_out():
        return True
    if item.get_closest_marker("kubernetes") and kubernetes.why_left_out():
        return True
    if item.get_closest_marker("root") and os.geteuid() != 0:
        return True
    if "second_runsc" in item.fixturenames and not runsc.named_second():
        return True
    return is_thorough(item) and not item.config.option.thorough


def needs_a_real_sandbox(item):
    has_server = {"server", "own_server", "runsc_server", "volume_server"} & {*item.fixturenames}
    return bool(has_server) and not item.get_closest_marker("in_memory")


def is_slow(item):
    """Whether `make test` leaves it out. A test that needs a real sandbox is in only if it is `quick`."""
    needs_more = {"provider_url", "second_runsc", "stores"} & {*item.fixturenames} or item.get_closest_marker(
        "kubernetes"
    )
    if needs_more or item.get_closest_marker("docker") or is_thorough(item):
        return True
    return needs_a_real_sandbox(item) and not item.get_closest_marker("quick")


# First, so that `-m slow` sees the mark.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in filter(is_slow, items):
        item.add_marker("slow")
    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]
    # Those that need no image run while it is built.
    # Docker's stay together, so that few workers need a server on it.
    items.sort(
        key=lambda item: (
            not item.get_closest_marker("first"),
            bool(item.get_closest_marker("docker")),
            needs_a_real_sandbox(item),
        )
    )


def pytest_terminal_summary(terminalreporter, config):
    say = terminalreporter.write_line
    if os.geteuid() != 0:
        say("Left out: the tests of volumes, which need root.", yellow=True)
    if config.option.markexpr == "not slow":
        say(
            "Left out: Docker, clusters, and real-sandbox tests not marked `quick`. `make test-all` has them."
        )
        return
    if config.option.markexpr == "slow":
        say("Left out: the tests that `make test` runs.")
    if not config.getoption("--thorough"):
        say("Left out: the tests marked `thorough`. `make test-all ARGS=--thorough` adds them.")
    if not runsc.named_second():
        say("Left out: the tests that need a current gVisor too. Name one in SECOND_RUNSC.", yellow=True)
    if why := docker.why_left_out():
        advice = "As root, `.ci/engine with make test-all` runs them on a private engine."
        say(f"Left out: the Docker tests. {why}. {advice}", yellow=True)
    if why := kubernetes.why_left_out():
        advice = "As root, `.ci/engine with .ci/kubernetes with make test-all` runs them."
        say(f"Left out: the Kubernetes tests. {why}. {advice}", yellow=True)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Calls `make` in one worker of the run. All of them get the text that it returned."""
    base = tmp_path_factory.getbasetemp()

    def result_of(name, make):
        with ((base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / f"once-{name}").open(
            "a+"
        ) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not Path(file.name).read_text():
                file.write(str(make()))
                file.flush()
            return Path(file.name).read_text()

    return result_of


# Tests that run side by side starve each other, and a starved kernel can miss the default grace.
SHARED = {
    "cors_origins": "https://chat.example",
    "stop_grace_s": 12,
    "busy_wait_s": 60,
    "hibernate_after_s": 10**5,
}


def shared_server(folder, **settings):
    (folder / "origins.pem").write_text(AUTHORITY.certificate)
    return Server(folder, **SHARED, egress_ca_path=folder / "origins.pem", **settings)


@pytest.fixture(scope="session")
def runsc_server(tmp_path_factory, once):
    """The first start on a machine obtains runsc and builds the image."""
    running = shared_server(
        tmp_path_factory.mktemp("server"),
        pool_size=1,
        keep_spare_runsc=True,
        limits_profiles=json.dumps([SMALL]),
    )
    with ExitStack() as stack:
        first = Path(once("templates", lambda: stack.enter_context(running).wait_for_stock().data_dir))
        if first != running.data_dir:
            running.copy_templates_from(Server(first.parent))
            stack.enter_context(running)
        yield running
    assert running.errors() == []
    assert running.sandboxes() == running.staged() == []


@pytest.fixture(scope="session")
def docker_server(tmp_path_factory, once):
    running = shared_server(tmp_path_factory.mktemp("docker"), command=None, backend="docker", pool_size=0)
    once("default-in-docker", lambda: docker.run(*COMMAND, "image", "load", "default", env=environment()))
    with running:
        yield running
    assert running.errors() == []
    assert docker.containers_of(running) == []


@pytest.fixture(scope="session")
def kubernetes_server(tmp_path_factory, sandbox_namespace, whole_image):  # noqa: F811
    chosen = sandbox_namespace.settings | {"kubernetes_images": f"default={whole_image}"}
    with shared_server(tmp_path_factory.mktemp("kubernetes"), command=None, pool_size=0, **chosen) as running:
        yield running
    assert running.errors() == []
    assert sandbox_namespace.pods_of(running.data_dir) == {}


@pytest.fixture(scope="session")
def second_runsc():
    """A current release of gVisor, besides the usual runsc."""
    return runsc.second()


@pytest.fixture
async def clock():
    with movable_clock() as movable:
        yield movable


@pytest.fixture
async def memory_server(tmp_path, clock):
    """Each test has its own, with the default settings."""
    async with MemoryServer(tmp_path / "server", clock) as running:
        yield running


@pytest.fixture
def backend_name(request):
    """Tests that are marked `every_backend` get each in turn."""
    return "memory" if request.node.get_closest_marker("in_memory") else "runsc"


@pytest.fixture
def server(request, backend_name):
    return request.getfixturevalue(f"{backend_name}_server")


@pytest.fixture
async def api(server):
    async with connect(server) as client:
        yield client
        if isinstance(server, MemoryServer):
            return
        # Even an idle sandbox takes CPU from the tests that follow.
        for session in (await client.request("GET", "/v1/sessions")).json["items"]:
            if session["name"] not in ("shared", "interrupted"):
                await client.request("DELETE", f"/v1/sessions/{session['id']}")
        # Later tests check that the server keeps no blob.
        for snapshot in (await client.request("GET", "/v1/snapshots")).json["items"]:
            await client.request("DELETE", f"/v1/snapshots/{snapshot['id']}")


@pytest.fixture
async def box(api):
    """A session of its own, with 512 MB."""
    return await api.create(limits=SMALL)


@pytest.fixture
async def shared(api):
    """A session for tests that neither damage it nor mind what others have left in it."""
    return await api.create(name="shared")


@pytest.fixture
def client(api):
    """The SDK's."""
    with Client(api.server.url, TOKEN) as own:
        yield own


@pytest.fixture
def session(client):
    """`shared`, through the SDK."""
    return client.session("shared")


@pytest.fixture
def own_server(request, backend_name):
    """Starts a server with other settings, or one that the test will kill. Gives its client."""
    return request.getfixturevalue("own_memory_server" if backend_name == "memory" else "own_real_server")


@pytest.fixture
async def own_memory_server(tmp_path, clock):
    async with AsyncExitStack() as stack:

        async def start(**settings):
            own = await stack.enter_async_context(MemoryServer(tmp_path, clock, **settings))
            return await stack.enter_async_context(connect(own))

        yield start


@pytest.fixture
async def own_real_server(server, backend_name, tmp_path):
    async with AsyncExitStack() as stack:

        async def start(before_start=lambda server: None, **settings):
            own = Server(tmp_path, **{"command": None, "pool_size": 0, "backend": backend_name, **settings})
            if backend_name == "runsc" and settings.get("use_templates") is None:
                own.copy_templates_from(server)
            if backend_name == "kubernetes":
                own.overrides |= {
                    k: v for k, v in server.overrides.items() if k.startswith(("kube", "runtime"))
                }
            before_start(own)
            return await stack.enter_async_context(connect(stack.enter_context(own)))

        yield start


@pytest.fixture
async def tenant(api):
    async with new_tenant(api) as made:
        yield made


@pytest.fixture(scope="session")
def provider_url():
    with provider() as url:
        yield url


@pytest.fixture
def realm(provider_url):
    """An issuer of the test's own, at a real provider."""
    return Realm(provider_url)


@pytest.fixture
async def company(own_server, realm):
    async with new_company(own_server, realm) as made:
        yield made


@pytest.fixture
def plain():
    with origin() as server:
        yield server


@pytest.fixture
def secure():
    with origin("https") as server:
        yield server


@pytest.fixture
def tls(tmp_path):
    """The settings that make a server speak HTTPS."""
    return tls_settings(tmp_path)
