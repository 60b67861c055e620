"""The Compose profile `cluster`, with its own networks and names, on an engine in a private network.

No registry is at hand, so the two stores' images are stand-ins with the real programs: Debian's PostgreSQL,
and conda-forge's SeaweedFS of the version that docker-compose.yml names.
"""

import os
import re
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import docker, kubernetes, kubernetes_tools
from tests.support.client import Box, connect
from tests.support.main_job import analyse_the_penguins
from tests.support.server import ASSETS

pytestmark = [pytest.mark.docker, pytest.mark.thorough, pytest.mark.timeout(1200)]
STORES = "cellblock-test-stores"
# The entry point does what the official image's does with these two variables.
POSTGRES_ENTRY = """#!/bin/sh -e
data=/var/lib/postgresql/data
if [ ! -e $data/PG_VERSION ]; then
    initdb --username="$POSTGRES_USER" --pwfile="$POSTGRES_PASSWORD_FILE" $data
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single -D $data postgres
    echo 'host all all all scram-sha-256' >>$data/pg_hba.conf
fi
exec postgres -D $data -h '*'
"""
POSTGRES = f"""FROM {STORES}
RUN install -d -o postgres -m 700 /var/lib/postgresql/data
USER postgres
STOPSIGNAL SIGINT
ENTRYPOINT ["postgres-entry"]
"""
BOTH = f"""FROM {docker.BASE}
RUN apt-get update && apt-get install --yes --no-install-recommends busybox postgresql-17 \
    && ln -s /bin/busybox /usr/local/bin/wget
COPY postgres-entry weed /usr/local/bin/
ENV PATH=/usr/lib/postgresql/17/bin:$PATH
"""


@pytest.fixture
def store_images(base_image, tmp_path):
    version = re.search(r"seaweedfs:([0-9.]+)", (docker.ROOT / "docker-compose.yml").read_text())[1]
    options = ["--quiet", "--yes", "--channel=conda-forge", f"--prefix={tmp_path / 'conda'}"]
    docker.run("micromamba", "create", *options, f"seaweedfs={version}")
    (context := tmp_path / "context").mkdir()
    shutil.copy(tmp_path / "conda/bin/weed", context)
    (context / "postgres-entry").write_text(POSTGRES_ENTRY)
    (context / "postgres-entry").chmod(0o755)
    (context / "Dockerfile").write_text(BOTH)
    docker.run("docker", "build", "--network=host", f"--tag={STORES}", context)
    docker.run("docker", "build", "--network=none", f"--tag={STORES}:postgres", "-", input=POSTGRES)
    return {"CELLBLOCK_S3_IMAGE": f"{STORES}:latest", "CELLBLOCK_POSTGRES_IMAGE": f"{STORES}:postgres"}


@pytest.fixture
def compose(server_image, store_images):
    # The engine's name service needs it, inside each container's network.
    kubernetes_tools.install_missing(["iptables"])
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        stack.callback(docker.run, ".ci/engine", "stop", folder)
        docker.run("unshare", "--net", "sh", "-ec", 'ip link set lo up; .ci/engine start "$0"', folder)
        host = f"unix://{folder}/docker.sock"
        copy = 'docker save "$@" | docker --host "$0" load'
        docker.run("bash", "-o", "pipefail", "-c", copy, host, server_image, *store_images.values())
        env = os.environ | store_images | {"DOCKER_HOST": host, "ASSETS": str(ASSETS)}

        def run(*arguments):
            files = ["--file=docker-compose.yml", "--file=tests/docker/compose.cluster.yml"]
            return docker.run("docker-compose", *files, *arguments, env=env)

        pid = (folder / "docker.pid").read_text()
        ports = [stack.enter_context(kubernetes.forward("127.0.0.1", port, pid)) for port in (8891, 8892)]
        run.nodes = [SimpleNamespace(url=f"http://127.0.0.1:{port}") for port in ports]
        yield run
        print(run("--profile=cluster", "logs", "--tail=60"))
        run("--profile=cluster", "down", "--volumes")


async def test_one_command_starts_a_cluster_whose_sessions_outlive_a_node_and_then_every_container(compose):
    compose("up", "--wait", "node-1", "node-2")
    assert sorted(compose("ps", "--services").split()) == ["node-1", "node-2", "postgres", "s3"]
    unsigned = "wget -O /dev/null http://s3:8333/cellblock 2>&1 || true"
    assert "403" in compose("exec", "s3", "sh", "-c", unsigned)
    token = compose("exec", "node-1", "cat", "/secrets/operator-token").strip()
    async with connect(compose.nodes[0], token) as first, connect(compose.nodes[1], token) as second:
        await analyse_the_penguins(first)
        made = await first.create(name="moves")
        await made.text("kept = 7")
        assert await Box(second, made.session).text("kept") == "7"
        assert made.id in compose("exec", "node-2", "cellblock", "sessions", "list")

        owner = (await made.get())["node"]
        compose("stop", owner)
        box = Box(second if owner == "node-1" else first, made.session)
        assert await box.text("kept += 1; kept") == "8"

        compose("--profile=cluster", "down")
        compose("up", "--wait", "node-1", "node-2")
        assert await made.text("kept") == "8"
        assert (await made.get())["last_loss"] is None
