"""The Docker engine that the tests use, and what they need in it."""

import os
import shutil
import ssl
import subprocess
from functools import cache
from pathlib import Path

import docker

from interpreter import settings
from interpreter.errors import SetupError
from interpreter.sandbox.docker.engine import Engine, require_runtime
from interpreter.sandbox.ownership import OWNER, owner_id
from interpreter.sandbox.provision import image_library

ROOT = Path(__file__).parents[2]
HOST = settings.load().docker_host
RUNTIME = settings.load().docker_runtime
BASE, SERVER = "cellblock-test-base", "cellblock-test-server"


@cache
def why_left_out():
    try:
        require_runtime(Engine(HOST, 30).api.info(), RUNTIME)
    except SetupError as error:
        return str(error).partition(". ")[0]
    if lacking := [tool for tool in ("docker", "dockerd", "docker-compose") if not shutil.which(tool)]:
        return f"There is no {lacking[0]} on PATH"
    return None if os.geteuid() == 0 else "They start an engine of their own too, which needs root"


def client(host=HOST):
    return docker.DockerClient(host, timeout=300)


def containers_of(server):
    engine = client(server.overrides.get("docker_host", HOST))
    label = f"{OWNER}={owner_id(server.data_dir)}"
    return engine.containers.list(all=True, filters={"label": label}, ignore_removed=True)


def run(*argv, **options):
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def make_base_image():
    """No registry is needed. It trusts what this host trusts, since packages may come through a proxy."""
    trusted = "/etc/host-certificates.pem"
    options = [
        "--mode=unshare",
        "--variant=apt",
        "--dpkgopt=force-unsafe-io",
        # As Debian's own image has them. Each layer is then smaller, and apt has less to read.
        '--aptopt=Acquire::Languages "none"',
        '--aptopt=Dir::Cache::srcpkgcache ""',
        *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")),
        f"--customize-hook=upload {ssl.get_default_verify_paths().cafile} {trusted}",
    ]
    change = f"ENV SSL_CERT_FILE={trusted} PIP_CERT={trusted}"
    script = f'mmdebstrap "$@" trixie - | docker import --change "{change}" - {BASE}'
    run("bash", "-o", "pipefail", "-c", script, "bash", *options)


def base_image(once):
    once("base-image", make_base_image)
    return BASE


def server_image(once):
    """Compose builds it, once in a run. The default image is then in the assets too, for it to mount."""
    files = ["--file=docker-compose.yml", "--file=tests/docker/compose.override.yml"]
    env = os.environ | {"CELLBLOCK_BASE_IMAGE": base_image(once), "CELLBLOCK_PORT": "0"}
    image_library(settings.load()).ensure("default", print)
    once("server-image", lambda: run("docker-compose", *files, "build", "cellblock", env=env) or "built")
    return SERVER
