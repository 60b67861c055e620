"""The contestants, behind one face: `start()` gives a kernel with `run(code)` and `close()`."""

import http.client
import json
import platform
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager
from websockets.sync.client import connect

from interpreter.sandbox.images.library import ImageLibrary
from tests.support.jupyter import Exchange, cell, request
from tests.support.peers import KERNEL_GATEWAY, peer
from tests.support.server import ASSETS, TOKEN, Server

IMAGES = ("default", "slim")


class Http:
    """A kept-alive connection for each thread."""

    def __init__(self, url):
        self.url, self._own = url, threading.local()

    def call(self, method, path, body=None):
        return json.loads(self.send(method, path, body) or "null")

    def send(self, method, path, body=None, headers=None):
        if not hasattr(self._own, "connection"):
            self._own.connection = http.client.HTTPConnection(self.url.removeprefix("http://"))
        data = None if body is None else json.dumps(body).encode()
        self._own.connection.request(method, path, data, headers or {"Authorization": f"token {TOKEN}"})
        response = self._own.connection.getresponse()
        content = response.read()
        assert response.status < 300, content
        return content


def shown(outputs):
    """The last result's text, or the type of a picture."""
    data = [output["data"] for output in outputs if "data" in output][-1]
    return "image/png" if "image/png" in data else data["text/plain"]


class NativeSession:
    def __init__(self, http, session):
        self._http, self.id, self.path = http, session["id"], f"/v1/sessions/{session['id']}"

    def run(self, code):
        return shown(self._http.call("POST", f"{self.path}/executions", {"code": code})["outputs"])

    def command(self, *argv):
        return self._http.call("POST", f"{self.path}/commands", {"argv": argv})["exit_code"]

    def hibernate(self):
        self._http.call("POST", f"{self.path}/hibernate", {})

    def fork(self):
        return NativeSession(self._http, self._http.call("POST", f"{self.path}/fork", {}))

    def close(self):
        self._http.call("DELETE", self.path)


class Cellblock(Http):
    def __init__(self, server):
        super().__init__(server.url)
        self.server = server

    def start(self, image=None):
        return NativeSession(self, self.call("POST", "/v1/sessions", {"image": image}))


class SocketKernel:
    def __init__(self, http, name):
        self._http = http
        self._path = f"/api/kernels/{http.call('POST', '/api/kernels', {'name': name})['id']}"
        self._socket = connect(f"ws{http.url.removeprefix('http')}{self._path}/channels?token={TOKEN}")

    def run(self, code):
        return shown(message["content"] for message in self.exchange(code) if message["channel"] == "iopub")

    def exchange(self, code):
        """Until both the reply and `idle` have come."""
        sent, exchange = request("execute_request", cell(code)), Exchange()
        self._socket.send(json.dumps(sent))
        while not (exchange.is_idle and exchange.of("execute_reply")):
            message = json.loads(self._socket.recv())
            if message["parent_header"].get("msg_id") == sent["header"]["msg_id"]:
                exchange.append(message)
        return exchange

    def close(self):
        self._socket.close()
        self._http.call("DELETE", self._path)


class Gateway(Http):
    def __init__(self, running):
        super().__init__(running.url)
        self.pid = running.pid

    def start(self, image="default"):
        return SocketKernel(self, image)


class BareKernel:
    def __init__(self, specs, image):
        self._manager = KernelManager(kernel_name=image, kernel_spec_manager=specs)
        self._manager.start_kernel(stderr=subprocess.DEVNULL)
        self._client = self._manager.client()
        self._client.start_channels(hb=False)
        self._client.wait_for_ready(60)

    def run(self, code):
        messages = []
        self._client.execute_interactive(code, output_hook=messages.append)
        return shown(message["content"] for message in messages)

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)


class Bare:
    def __init__(self, folder):
        self._specs = KernelSpecManager(kernel_dirs=[str(folder / "kernels")])

    def start(self, image="default"):
        return BareKernel(self._specs, image)


def write_kernelspecs(folder):
    """Stock ipykernel, with no sandbox, on the very Python and packages that are in Cellblock's images."""
    library = ImageLibrary(ASSETS / "images")
    for name in IMAGES:
        root = library.root(library.ensure(name, print).digest)
        libraries = root / f"usr/lib/{platform.machine()}-linux-gnu"
        python = [next(libraries.glob("ld-linux*")), "--library-path", libraries, root / "usr/bin/python3"]
        own = {"XDG_DATA_HOME": root / "usr/share", "MPLCONFIGDIR": folder, "IPYTHONDIR": folder / "ipython"}
        spec = {
            "argv": [*map(str, python), "-m", "ipykernel_launcher", "-f", "{connection_file}"],
            "env": {key: str(path) for key, path in own.items()} | {"OPENBLAS_NUM_THREADS": "1"},
            "display_name": name,
            "language": "python",
        }
        (folder / "kernels" / name).mkdir(parents=True)
        (folder / "kernels" / name / "kernel.json").write_text(json.dumps(spec))


@contextmanager
def cellblock(**settings):
    """Its pool does not grow unless asked to, since filling it would slow the peers in their turns."""
    settings = {"keep_spare_runsc": None, **settings}
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), **settings) as server:
        yield Cellblock(server.wait_for_stock())


@contextmanager
def unsandboxed():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_kernelspecs(folder)
        gateway = stack.enter_context(peer(KERNEL_GATEWAY, folder, JUPYTER_PATH=str(folder)))
        yield Gateway(gateway), Bare(folder)
