"""Jupyter's own servers, each in a process and a folder of its own."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from tests.support.server import TOKEN

_SERVER = ("--ServerApp.port={port}", "--allow-root", "--no-browser", f"--IdentityProvider.token={TOKEN}")
STOCK_SERVER = ("jupyter_server", *_SERVER, "--ServerApp.jpserver_extensions={{}}")
# Left alone, it would look for news and extensions on the internet.
LAB = (
    "jupyterlab",
    *_SERVER,
    "--LabApp.news_url=None",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
)
KERNEL_GATEWAY = (
    "kernel_gateway",
    "--KernelGatewayApp.port={port}",
    f"--KernelGatewayApp.auth_token={TOKEN}",
)


@contextmanager
def peer(command, folder, **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own_folders = {
        name: str(folder / ".jupyter") for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    }
    argv = [sys.executable, "-m", *(word.format(port=port) for word in command)]
    url, log_path = f"http://127.0.0.1:{port}", folder / ".log"
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            argv, cwd=folder, env=os.environ | own_folders | environment, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + 90
        while not _answers(url):
            assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
            time.sleep(0.1)
        yield SimpleNamespace(url=url, pid=process.pid)
    finally:
        process.terminate()
        process.wait(60)


def _answers(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/api?token={TOKEN}", timeout=5):
        return True
    return False
