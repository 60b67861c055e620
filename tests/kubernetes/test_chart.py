"""The chart at work: two nodes of the real image, with PostgreSQL and S3, reached through their Service."""

import asyncio
import json
import secrets
from contextlib import ExitStack, aclosing, suppress
from types import SimpleNamespace

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from interpreter import AsyncClient
from interpreter.sandbox.ownership import SANDBOX
from tests.kubernetes.chart import CHART, watched_series
from tests.support import docker, kubernetes
from tests.support.client import connect, eventually, printed
from tests.support.main_job import analyse_the_penguins
from tests.support.pods import import_default_image
from tests.support.server import ASSETS, TOKEN
from tests.support.stores import Stores

pytestmark = [pytest.mark.kubernetes, pytest.mark.docker, pytest.mark.timeout(900)]
NODES = "--selector=app.kubernetes.io/component=node"
# The image that the other tests have built, where a first start would take minutes to build another.
HOST_ASSETS = {
    "extraEnv": [{"name": "CELLBLOCK_ASSETS_DIR", "value": str(ASSETS)}],
    "extraVolumes": [{"name": "assets", "hostPath": {"path": str(ASSETS)}}],
    "extraVolumeMounts": [{"name": "assets", "mountPath": str(ASSETS)}],
}
COUNTING_CELL = """
with open('runs', 'a') as runs:
    runs.write('ran\\n')
count = 0
while not os.path.exists('stop'):
    print(count)
    count += 1
    time.sleep(0.2)
"""


class Release:
    def __init__(self, namespace, image, stack):
        self.namespace, self._stack = namespace, stack
        repository, _, tag = image.partition(":")
        self._values = {
            "image": {"repository": repository, "tag": tag, "pullPolicy": "Never"},
            "resources": {"requests": {"cpu": "100m", "memory": "256Mi", "ephemeral-storage": "1Mi"}},
            "preStopSeconds": 2,
        }

    def make_secrets(self, stores):
        name = stores.create()
        contents = {
            "cellblock": {"operator-token": TOKEN, "database-url": stores.database_url(name)},
            "cellblock-keys": {"1.key": secrets.token_hex(32)},
            "cellblock-store": stores.store_environment(),
        }
        kind = {"apiVersion": "v1", "kind": "Secret"}
        self.namespace.apply(
            *({**kind, "metadata": {"name": n}, "stringData": c} for n, c in contents.items())
        )
        self._values["objectStore"] = {"url": f"s3://{name}", "secretName": "cellblock-store"}

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.namespace.get("pods", NODES)["items"]}

    def _roll_out(self, values):
        old = [f"pod/{name}" for name in self.pods()]
        # Their logs go with them, so they are copied to the test's output as they are written.
        for pod in old:
            follower = self._stack.enter_context(self.namespace.follow_log(pod))
            self._stack.callback(follower.kill)
        self._values |= values
        upgrade = ["upgrade", "--install", "cellblock", CHART, "--values=-"]
        self.namespace.helm(*upgrade, input=json.dumps(self._values))
        self.namespace.kubectl("rollout", "status", "deployment/cellblock", "--timeout=400s")
        if old:
            self.namespace.kubectl("wait", "--for=delete", "--timeout=400s", *old)

    async def roll_out(self, **values):
        """Install or upgrade, and return when only new pods are left."""
        await asyncio.to_thread(self._roll_out, values)

    def server_at(self, address):
        port = self._stack.enter_context(kubernetes.forward(address, 8888))
        return SimpleNamespace(url=f"http://127.0.0.1:{port}")

    async def service(self):
        server = self.server_at(self.namespace.get("service/cellblock")["spec"]["clusterIP"])

        # The node's rules follow a moment after the pods are ready.
        async def answers():
            with suppress(aiohttp.ClientConnectionError):
                async with connect(server) as api:
                    return (await api.request("GET", "/readyz")).status == 200

        await eventually(answers)
        return server

    async def unserved(self, series):
        """Return those of the series, each a name and labels, that no node has in its metrics."""
        served = []
        for pod in self.pods().values():
            async with connect(self.server_at(pod["status"]["podIP"])) as api:
                text = (await api.request("GET", "/metrics")).body.decode()
            served += (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return [
            (name, labels)
            for name, labels in series
            if not any(each.name == name and labels.items() <= each.labels.items() for each in served)
        ]


@pytest.fixture
def stores():
    ports = kubernetes.free_port(), kubernetes.free_port()
    with Stores(kubernetes.NODE_ADDRESS, kubernetes.inside(), ports) as running:
        yield running


@pytest.fixture
def release(stores, namespace, once):
    built = docker.server_image(once)
    image = once("server-in-kubernetes", lambda: kubernetes.import_from_docker(built))
    with ExitStack() as stack:
        own = Release(namespace, image, stack)
        own.make_secrets(stores)
        yield own


async def collect(events, into):
    async with aclosing(events):
        async for event in events:
            into.append(event)


@pytest.mark.thorough
async def test_the_main_job_and_then_a_rolling_upgrade_under_a_running_cell(release):
    settings = {"pool_size": 0, "use_templates": False}
    await release.roll_out(settings=settings, **HOST_ASSETS)
    server, old_pods = await release.service(), release.pods()
    async with connect(server) as api, AsyncClient(server.url, TOKEN) as client, asyncio.TaskGroup() as tasks:
        await analyse_the_penguins(api)

        box = await api.create(name="rolled")
        session = await client.session("rolled")
        await session.run("import os, time; kept = os.urandom(16).hex()")
        kept, upload = (await session.run("kept")).text, secrets.token_bytes(1 << 20)
        await session.files.write("upload", upload)
        streamed = []
        following = tasks.create_task(collect(session.events(), streamed))
        waiting = tasks.create_task(session.run(COUNTING_CELL, timeout_s=850))

        async def has_counted():
            return printed(await box.events())

        await eventually(has_counted)
        assert (await box.get())["node"] in old_pods
        await release.roll_out(settings=settings | {"max_text_chars": 20_000})
        new_pods = release.pods()
        assert len(new_pods.keys() - old_pods.keys()) == len(new_pods) == 2
        assert not waiting.done(), waiting.result()
        await session.files.write("stop", "")

        assert (await waiting).status == "ok"
        assert await session.files.read("runs") == b"ran\n"
        assert await session.files.read("upload") == upload
        assert (await session.run("kept")).text == kept
        count = int((await session.run("count")).text)
        events, found = await box.events(), await box.get()
        assert printed(events).split() == [str(number) for number in range(count)]
        assert (found["node"] in new_pods, found["last_loss"]) == (True, None)
        numbers = [event["seq"] for event in events]
        assert numbers == list(range(1, len(events) + 1))
        await eventually(lambda: len(streamed) >= len(events))
        following.cancel()
        assert [event.seq for event in streamed][: len(events)] == numbers

        nodes = (await api.request("GET", "/v1/nodes")).json["items"]
        assert {node["name"] for node in nodes if node["state"] != "stopped"} == set(new_pods)
        assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in new_pods.values()] == [0, 0]

        # The alerts and the dashboard read only what is served. One series needs a running cell.
        await box.begin("time.sleep(600)")
    assert await release.unserved(watched_series()) == []


@pytest.mark.thorough
async def test_the_main_job_with_no_privileged_pod_and_files_through_an_upgrade(release, runtime_class, once):
    namespace = release.namespace
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=baseline")
    image = once("whole-kernel-in-kubernetes", lambda: import_default_image(is_whole=True))
    settings = {"runtime_class": runtime_class, "kubernetes_images": {"default": image}, "pool_size": 0}
    await release.roll_out(backend="kubernetes", settings=settings)
    async with connect(await release.service()) as api:
        await analyse_the_penguins(api)
        box = await api.create()
        assert "gVisor" in (await box.command("dmesg"))["stdout"]
        await box.upload("notes", b"kept")
        [pod] = namespace.get("pods", f"--selector={SANDBOX}")["items"]
        assert pod["metadata"]["ownerReferences"][0]["name"] == (await box.get())["node"]

        await release.roll_out(settings=settings | {"max_text_chars": 20_000})
        assert await box.download("notes") == b"kept"
        answer, notice = (await box.text("1 + 1")).split("\n", 1)
        assert (answer, "saves files only" in notice) == ("2", True)
        assert (await box.get())["node"] in release.pods()
    namespace.helm("uninstall", "cellblock")
