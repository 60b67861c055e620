"""A real OCI registry on loopback, for tests and benchmarks.

    with Registry() as registry:
        source = registry.push("tasks/hello:1", ContainerImage([root_folder], workdir="/app"))

A server may pull from it if its `image_registries` has `registry.host`.
"""

import base64
import json
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from interpreter.sandbox import host_tools
from tests.support.container_images import INDEX, digest, index_of
from tests.support.runsc import say
from tests.support.server import ASSETS
from tests.support.stores import free_port

USERNAME, PASSWORD = "puller", "registry-password-1"
ENCODED_LOGIN = base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
LOGIN_HEADER = f"Basic {ENCODED_LOGIN}"
_PASSWORD_HASH = "$2b$04$94an8abYiOzamvGF0M0esuhLmWsiZfiCvHSJ0nh10d.y94.DQ0fEa"
_PACKAGE = "docker-registry"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def registry_path():
    """Debian's package would start a service, so it is only unpacked, once, beside the assets."""
    if found := shutil.which(_PACKAGE):
        return Path(found)
    folder = ASSETS / "test-tools" / _PACKAGE
    with host_tools.locked_scratch(folder.parent, say) as scratch:
        if not folder.exists():
            host_tools.run(f"obtain {_PACKAGE}", ["apt-get", "download", _PACKAGE], cwd=scratch)
            [package] = scratch.glob("*.deb")
            host_tools.run(f"unpack {_PACKAGE}", ["dpkg-deb", "--extract", package, scratch / "new"])
            (scratch / "new").rename(folder)
    return folder / "usr/bin" / _PACKAGE


@contextmanager
def serving(folder, storage, auth=None, tls=None):
    """Run a registry, with its own files in `folder` and its images in `storage`. Yield its port."""
    port = free_port()
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(storage)}},
        "http": {"addr": f"127.0.0.1:{port}", **({"tls": tls} if tls else {})},
        # So that a test can push what a careful registry would refuse.
        "validation": {"manifests": {"urls": {"allow": ["^http://127"]}}},
        **({"auth": auth} if auth else {}),
    }
    (folder / "config.yml").write_text(json.dumps(config))
    argv = ["setpriv", "--pdeathsig", "KILL", registry_path(), "serve", folder / "config.yml"]
    with (folder / "log").open("wb") as log, subprocess.Popen(argv, stdout=log, stderr=log) as process:
        try:
            while "listening on" not in (said := (folder / "log").read_text()):
                assert process.poll() is None, said
                time.sleep(0.02)
            yield port
        finally:
            process.kill()


class Registry:
    """As a context, it runs. With `needs_login`, it takes only `USERNAME` and `PASSWORD`."""

    def __init__(self, needs_login=False):
        self._needs_login, self._stack = needs_login, ExitStack()

    def __enter__(self):
        with self._stack as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="registry-")))
            (self.folder / "htpasswd").write_text(f"{USERNAME}:{_PASSWORD_HASH}\n")
            login = {"htpasswd": {"realm": "tests", "path": str(self.folder / "htpasswd")}}
            auth = login if self._needs_login else None
            self.port = stack.enter_context(serving(self.folder, self.folder, auth=auth))
            self.host = f"127.0.0.1:{self.port}"
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _request(self, method, path, content=None, media_type="application/octet-stream"):
        headers = {"Authorization": LOGIN_HEADER, "Content-Type": media_type}
        url = path if "://" in path else f"http://{self.host}{path}"
        with _DIRECT.open(urllib.request.Request(url, content, headers, method=method)) as response:
            return response.headers

    def push(self, name, *images):
        """Push a `ContainerImage` as `REPOSITORY:TAG`, or an index of several. Return the reference."""
        repository, _, tag = name.partition(":")
        for image in images:
            for blob in (image.config, *image.blobs):
                upload = self._request("POST", f"/v2/{repository}/blobs/uploads/")["Location"]
                self._request("PUT", f"{upload}&digest={digest(blob)}", blob)
            version = tag if len(images) == 1 else digest(image.manifest)
            self._request("PUT", f"/v2/{repository}/manifests/{version}", image.manifest, image.media_type)
        if len(images) > 1:
            self._request("PUT", f"/v2/{repository}/manifests/{tag}", index_of(*images), INDEX)
        return f"{self.host}/{name}"

    def file_of(self, blob):
        """Where it keeps a blob or a manifest, for a test to damage or remove."""
        name = digest(blob).removeprefix("sha256:")
        return self.folder / "docker/registry/v2/blobs/sha256" / name[:2] / name / "data"


class SlowRoute(socketserver.ThreadingTCPServer):
    """Another address of a registry, which holds each connection once it has sent `after_bytes` on it."""

    daemon_threads = True

    def __init__(self, registry, after_bytes=100_000):
        super().__init__(("127.0.0.1", 0), None)
        self.host, self._registry = f"127.0.0.1:{self.server_address[1]}", registry
        self._after_bytes, self._is_broken = after_bytes, False
        self.is_holding, self._is_over = threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.break_off()
        self.shutdown()
        self.server_close()

    def release(self):
        self._is_over.set()

    def break_off(self):
        """End the connections that are held, and every later one."""
        self._is_broken = True
        self._is_over.set()

    def finish_request(self, client, _):
        with socket.create_connection(("127.0.0.1", self._registry.port)) as upstream, suppress(OSError):
            threading.Thread(target=_pass_on, args=[client, upstream], daemon=True).start()
            sent = 0
            while not self._is_broken and (data := upstream.recv(16384)):
                client.sendall(data)
                if (sent := sent + len(data)) > self._after_bytes:
                    self.is_holding.set()
                    self._is_over.wait()


def _pass_on(source, target):
    with suppress(OSError):
        while data := source.recv(16384):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
