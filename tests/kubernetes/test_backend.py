"""What is particular to the kubernetes backend. The conformance suite has the rest."""

import asyncio
import base64
import secrets
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import psutil
import pytest

from interpreter import settings
from interpreter.errors import SetupError
from interpreter.sandbox.kubernetes import images
from interpreter.sandbox.provision import image_library, provision
from tests.support import kubernetes
from tests.support.client import Box, connect, ending, eventually, printed
from tests.support.cluster import Cluster
from tests.support.main_job import analyse_the_penguins
from tests.support.pods import grant_rights
from tests.support.server import COMMAND, Server, environment
from tests.support.stores import Stores

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(400)]
WAIT_FOR_GO = "import os, time\nwhile not os.path.exists('go'): time.sleep(.01)\n"


@pytest.fixture
def pods(sandbox_namespace):
    return sandbox_namespace


@pytest.fixture
async def serve(pods, tmp_path):
    """Starts a server, and gives its client. It must leave no pod, and log no unexpected error."""
    servers = []
    async with AsyncExitStack() as stack:

        async def start(**changes):
            (folder := tmp_path / str(len(servers))).mkdir()
            chosen = {"pool_size": 0, "assets_dir": None, **pods.settings, **changes}
            servers.append(server := Server(folder, command=None, **chosen))
            await asyncio.to_thread(server.start)
            stack.push_async_callback(asyncio.to_thread, server.__exit__)
            return await stack.enter_async_context(connect(server))

        yield start
    for server in servers:
        assert {error["message"] for error in server.errors()} <= {"a sandbox could not start"}
        assert pods.pods_of(server.data_dir) == {}


def pod_name(box):
    return f"cellblock-{box.api.server.record(box.id)['sandbox_id']}"


class Gate:
    """A TCP relay to the API server, which can drop its connections and refuse new ones."""

    def __init__(self, port):
        self.is_open, self._port, self._writers = True, port, set()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._carry, "127.0.0.1", 0)
        self.url = f"https://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.cut()

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()

    async def _carry(self, reader, writer):
        if not self.is_open:
            return writer.transport.abort()
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers |= {writer, far_writer}
        return await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while self.is_open and (data := await reader.read(1 << 16)):
                writer.write(data)
                await writer.drain()
        writer.close()


@pytest.fixture
async def gate(pods):
    async with Gate(pods.port) as own:
        yield own


LISTENER = f"""
import socket, sys
listener = socket.create_server(("{kubernetes.NODE_ADDRESS}", 0))
print(listener.getsockname()[1], flush=True)
print(socket.socket().connect_ex((sys.stdin.readline().strip(), 8000)), flush=True)
listener.setblocking(False)
try:
    print(listener.accept())
except BlockingIOError:
    print("nobody came")
"""


async def test_a_pod_is_cut_off_keeps_its_link_out_of_the_log_and_outlasts_an_outage(gate, serve, pods):
    api = await serve(kubernetes_url=gate.url, unresponsive_s=120)
    box = await api.create()
    pod = pods.get("pod", name := pod_name(box))
    assert (pod["spec"]["runtimeClassName"], pod["spec"].get("volumes")) == ("gvisor", None)
    assert box.id not in str(pod)

    argv = [*kubernetes.inside(), sys.executable, "-c", LISTENER]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        address = (kubernetes.NODE_ADDRESS, int(node.stdout.readline()))
        await box.text("import errno, socket; own = socket.create_server(('', 8000))")
        assert await box.text(f"socket.socket().connect_ex({address}) == errno.ENETUNREACH") == "True"
        assert node.communicate(f"{pod['status']['podIP']}\n")[0] == "111\nnobody came\n"

    script = "echo $GREETING; env | grep -c KUBERNETES; grep -E 'Cap(Eff|Bnd)' /proc/1/status | cut -f 2"
    script += "; for file in /srv/x /dev/termination-log /dev/mqueue/x; do echo >$file && echo wrote; done"
    seen = (await box.command("bash", "-c", script))["stdout"].split()
    assert seen == ["hello", "0", *["00000000000000e0"] * 2]

    assert await box.text("print('private' + ' words')") == "private words"
    lines = pods.kubectl("logs", name).split()
    assert len(lines) > 5
    assert not any(b"private" in base64.b64decode(line) for line in lines)

    content = secrets.token_bytes(12 << 20)
    running = await box.begin("import time\nfor number in range(300): print(number); time.sleep(.01)")
    uploading = asyncio.create_task(box.upload("large", content))
    await asyncio.sleep(0.1)
    gate.is_open = False
    gate.cut()
    assert (await api.request("POST", "/v1/sessions", {})).refusal == (503, "sandbox_start_failed")
    await asyncio.sleep(1)
    gate.is_open = True
    await uploading
    downloading = asyncio.create_task(box.download("large"))
    await asyncio.sleep(0.1)
    gate.cut()
    assert await downloading == content
    result = await box.wait(running)
    assert ending(result) == ("ok", None, False)
    assert printed(result["outputs"]).split() == ["begun", *map(str, range(300))]


@pytest.mark.thorough
async def test_after_a_kill_sessions_are_adopted_and_then_go_with_the_servers_pod(serve, pods):
    owner = f"server-{secrets.token_hex(4)}"
    # It need not run to own others.
    idle = {"schedulerName": "none", "containers": [{"name": "server", "image": kubernetes.BUSYBOX}]}
    pods.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": owner}, "spec": idle})
    api = await serve(kubernetes_pod_name=owner)
    server = api.server
    box, ephemeral = await asyncio.gather(api.create(), api.create(ephemeral=True))
    await ephemeral.text("1")
    running = await box.begin(f"{WAIT_FOR_GO}print('ended')")
    assert len(pods.pods_of(server.data_dir)) == 2

    server.kill()
    await eventually(lambda: list(pods.pods_of(server.data_dir)) == [pod_name(box)], every_s=0.5)
    labels = pods.get("pod", pod_name(box))["metadata"]["labels"]
    strays = {"orphan": labels, "neighbour": labels | {"cellblock.owner": "another"}}
    for stray, own in strays.items():
        metadata = {"name": f"cellblock-{stray}", "labels": own | {"cellblock.sandbox": stray}}
        pods.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": idle})
    await asyncio.to_thread(server.start)

    await eventually(lambda: list(pods.pods_of(server.data_dir)) == [pod_name(box)], every_s=0.5)
    assert pods.kubectl("delete", "pod", "cellblock-neighbour", "--output=name").strip()
    await box.upload("go", b"")
    result = await box.wait(running)
    assert (ending(result), printed(result["outputs"])) == (("ok", None, False), "begun\nended\n")

    doomed = await box.begin("time.sleep(600)")
    pods.kubectl("delete", "pod", owner)
    assert ending(await box.wait(doomed)) == ("killed", "sandbox_lost", True)


@pytest.mark.thorough
async def test_the_main_job_runs_in_a_pod_from_the_pool_and_hibernation_keeps_files(serve, pods, whole_image):
    api = await serve(pool_size=1, kubernetes_images=f"default={whole_image}")
    await asyncio.to_thread(api.server.wait_for_stock, ready=1)
    [waiting] = pods.pods_of(api.server.data_dir)
    box = await api.create()
    assert (pod_name(box), await box.text("import sys; 'pandas' in sys.modules")) == (waiting, "True")
    await analyse_the_penguins(api)

    for path, body in (("/fork", {}), ("/snapshots", {}), ("/executions", {"code": "1", "dry_run": True})):
        assert (await box.request("POST", path, body)).refusal == (409, "unsupported_by_backend")
    with_root = await api.request("POST", "/v1/sessions", {"root": True})
    assert with_root.refusal == (409, "unsupported_by_backend")
    await box.upload("file", b"bytes")
    assert (await box.post("/hibernate"))["saves_memory"] is False
    await eventually(lambda: waiting not in pods.pods_of(api.server.data_dir), every_s=0.5)
    result = await box.run("print(open('file').read(), 'sys' in dir())")
    assert (ending(result), printed(result["outputs"])) == (("ok", None, True), "bytes False\n")


@pytest.mark.thorough
async def test_a_restart_keeps_variables_or_else_files(serve, pods):
    api = await serve()
    survivor, casualty = boxes = await asyncio.gather(api.create(), api.create())
    for box in boxes:
        await box.text("kept = 7; open('file', 'w').write('bytes')")
    await asyncio.to_thread(api.server.stop)
    pods.kubectl("delete", "pod", pod_name(casualty))
    await asyncio.to_thread(api.server.start)
    assert await survivor.text("kept") == "7"
    assert await casualty.download("file") == b"bytes"


@pytest.mark.thorough
async def test_a_pod_ends_itself_when_no_server_comes_back(serve, pods):
    api = await serve(kubernetes_orphan_timeout_s=10)
    server, box = api.server, await api.create()
    for helper in psutil.Process(server.process.pid).children():
        helper.kill()
    server.kill()
    await eventually(lambda: pods.get("pod", pod_name(box))["status"]["phase"] == "Failed", every_s=1)
    assert "had not heard from its server" in pods.kubectl("logs", "--tail=1", pod_name(box))
    await asyncio.to_thread(server.start)
    assert ending(await box.run("1")) == ("ok", None, True)


@pytest.mark.thorough
async def test_a_paused_nodes_pod_ends_itself_before_another_node_takes_over(pods, tmp_path):
    chosen = {"pool_size": 0, "assets_dir": None, "lease_s": 10, **pods.settings}
    with Stores() as stores, Cluster(stores, tmp_path, **chosen) as cluster:
        a, b = cluster.add("a"), cluster.add("b")
        async with connect(a) as near, connect(b) as far:
            box = await near.create()
            await box.text("kept = 7")
            await asyncio.sleep(12)
            assert await box.text("kept") == "7"
            name = pod_name(box)

            async def may_be_taken_over():
                nodes = (await far.request("GET", "/v1/nodes")).json["items"]
                return [node["state"] for node in nodes] == ["dead", "serving"]

            async def serves_again():
                return (await box.request("GET")).status == 200

            a.process.send_signal(signal.SIGSTOP)
            try:
                await eventually(may_be_taken_over)
                assert "had not heard from its server" in pods.kubectl("logs", "--tail=1", name)
                assert ending(await Box(far, box.session).run("1")) == ("ok", None, True)
            finally:
                a.process.send_signal(signal.SIGCONT)
            await eventually(lambda: pods.pods_of(a.data_dir) == {})
            await eventually(serves_again)
    assert cluster.errors() == []


@pytest.mark.thorough
def test_two_servers_learn_the_same_of_an_image_as_its_files_say(pods, tmp_path, whole_image):
    chosen = settings.load(**pods.settings | {"kubernetes_images": f"default={whole_image}"})
    first, second = (provision(chosen, tmp_path / name / "sandboxes", print) for name in "ab")
    found, library = first.find_image("default"), image_library(chosen)
    assert found == second.find_image("default")
    assert second.has_image(found)
    own = library.find("default")
    assert (found.python, found.kernelspecs, found.env) == (
        own.python,
        own.kernelspecs,
        {"GREETING": "hello"},
    )
    assert first.packages(found) == library.manifest(own.digest).packages
    assert first.software(found) == library.software(own.digest)
    assert first.kernel_logos(found, "python3") == library.kernel_logos(own, "python3") != {}


@pytest.mark.thorough
def test_doctor_finds_every_protection(pods, tmp_path):
    argv = [*COMMAND, "doctor", "--backend", "kubernetes", "--data-dir", tmp_path]
    done = subprocess.run(argv, env=environment(**pods.settings), capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.count(" ok ")) == (0, 14), done.stdout + done.stderr


@pytest.mark.thorough
def test_doctor_runs_in_an_unprivileged_pod_with_that_pods_own_credentials(pods, namespace):
    """Its program comes from the host's folders, which the sandboxes' namespace would not allow."""
    folders = {"/usr", "/lib", "/lib64", str(kubernetes.ROOT), sys.prefix, sys.base_prefix}
    folders = sorted(folder for folder in folders if Path(folder).exists())
    grant_rights(namespace, "default")
    container = {
        "name": "server",
        "image": kubernetes.BUSYBOX,
        "command": [*COMMAND, "doctor", "--backend=kubernetes", "--data-dir=/data/own"],
        "env": [
            {"name": f"CELLBLOCK_{name.upper()}", "value": pods.settings[name]}
            for name in ("runtime_class", "kubernetes_images")
        ],
        "securityContext": {"runAsUser": 65534, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [
            *({"name": f"v{n}", "mountPath": path, "readOnly": True} for n, path in enumerate(folders)),
            {"name": "data", "mountPath": "/data"},
        ],
    }
    volumes = [{"name": f"v{n}", "hostPath": {"path": path}} for n, path in enumerate(folders)]
    spec = {"containers": [container], "volumes": [*volumes, {"name": "data"}], "restartPolicy": "Never"}
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "server"}, "spec": spec})
    owners = set()
    while (phase := namespace.get("pod", "server")["status"]["phase"]) in ("Pending", "Running"):
        found = namespace.get("pods", "--selector=cellblock.sandbox")["items"]
        owners |= {pod["metadata"]["ownerReferences"][0]["name"] for pod in found}
    assert (phase, owners) == ("Succeeded", {"server"})


@pytest.fixture
def refusal(pods, tmp_path):
    def of(**changes):
        with pytest.raises(SetupError) as raised:
            provision(settings.load(**pods.settings | changes), tmp_path / "sandboxes", print)
        assert pods.pods_of(tmp_path) == {}
        return str(raised.value)

    return of


def test_without_an_isolating_class_or_access_it_refuses_to_start(pods, refusal, tmp_path):
    plain = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "plain"}}
    pods.apply(plain | {"handler": "runc"})
    assert "'plain' has the handler runc" in refusal(runtime_class="plain")
    assert '"absent" not found' in refusal(runtime_class="absent")
    assert 'cannot list resource "pods"' in refusal(kubernetes_namespace="default")
    assert "has no pod absent" in refusal(kubernetes_pod_name="absent")
    assert "is not trusted" in refusal(kubernetes_ca_path=None)
    (tmp_path / "token").write_text("expired")
    assert "Unauthorized" in refusal(kubernetes_token_path=tmp_path / "token")


@pytest.mark.thorough
def test_an_image_that_cannot_serve_is_refused_with_the_cause(refusal, monkeypatch):
    assert "InvalidImageName" in refusal(kubernetes_images="default=Not/Valid")
    assert "python3" in refusal(kubernetes_images=f"default={kubernetes.BUSYBOX}")
    monkeypatch.setattr(images.guest_code, "MOUNT_POINT", "/opt/absent")
    assert "its image is not prepared for pods" in refusal()


@pytest.mark.thorough
async def test_a_pod_that_fits_no_node_is_given_up_with_the_schedulers_reason(serve):
    api = await serve(start_timeout_s=15, max_memory_mb=10**6, total_memory_mb=10**7, memory_overcommit=1)
    response = await api.request("POST", "/v1/sessions", {"limits": {"memory_mb": 10**6}})
    assert response.refusal == (503, "sandbox_start_failed")
    assert "Insufficient memory" in api.server.log
