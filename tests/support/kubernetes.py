"""The private Kubernetes of `.ci/kubernetes`, and what the tests need in it.

    .ci/kubernetes with .venv/bin/pytest tests/kubernetes
    .ci/kubernetes start /tmp/k && . /tmp/k/env    # or keep one while you work, until `stop /tmp/k`

Its API server is on the host's loopback: give a client `kubeconfig()`. Its pods and Services are in a network
of their own, which `forward` reaches from a test, and `inside` from a command. Pods reach a server that was
started with `inside` at `NODE_ADDRESS`. They can mount the host's folders, except those under /run, /var/lib
and /var/log. There is no registry: import each image. There is no DNS, and NetworkPolicies are not enforced.

No test ever uses the cluster of your own KUBECONFIG. As a program, this imports `BUSYBOX`.
"""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
NODE_ADDRESS = "10.88.0.1"
RUNTIME_CLASS = "gvisor"
BUSYBOX = "localhost/busybox:test"
"""An image that is always there. It sleeps, unless a pod gives it another command."""


def folder():
    """Its logs are in `logs/`."""
    return Path(os.environ["PRIVATE_KUBERNETES"])


def kubeconfig():
    """The file that makes a client on the host the cluster's administrator."""
    return folder() / "kubeconfig"


@cache
def why_left_out():
    if not os.environ.get("PRIVATE_KUBERNETES"):
        return "There is no private Kubernetes"
    if not kubeconfig().exists() or attempt("kubectl", "get", "--raw=/readyz").returncode:
        return f"The private Kubernetes in {folder()} does not answer"
    return None


def attempt(program, *arguments, **options):
    """Run kubectl, helm or promtool, and return the completed process."""
    env = os.environ | {"KUBECONFIG": str(kubeconfig()), "KUBECACHEDIR": str(folder() / "cache")}
    env |= {f"HELM_{kind}_HOME": str(folder() / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
    argv = [folder() / "tools/clients" / program, *arguments]
    return subprocess.run(argv, cwd=ROOT, env=env, capture_output=True, text=True, check=False, **options)


def run(program, *arguments, **options):
    done = attempt(program, *arguments, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


class Namespace:
    """Runs kubectl and helm in one namespace."""

    def __init__(self, name):
        self.name = name

    def kubectl(self, *arguments, **options):
        return run("kubectl", f"--namespace={self.name}", *arguments, **options)

    def helm(self, *arguments, **options):
        return run("helm", f"--namespace={self.name}", *arguments, **options)

    def get(self, *what):
        return json.loads(self.kubectl("get", "--output=json", *what))

    def apply(self, *objects):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("apply", "--filename=-", input=json.dumps(listed))

    def follow_log(self, pod):
        """Start a process that prints a pod's log until the pod ends."""
        options = [
            f"--kubeconfig={kubeconfig()}",
            f"--cache-dir={folder() / 'cache'}",
            f"--namespace={self.name}",
        ]
        return subprocess.Popen(
            [folder() / "tools/clients/kubectl", *options, "logs", "--follow", "--prefix", pod]
        )

    def report(self):
        """Its pods, their logs and its events, to explain a failure."""
        own = f"--namespace={self.name}"
        pods = attempt("kubectl", own, "get", "pods", "--output=name").stdout.split()
        asked = [("get", "pods", "--output=wide"), ("events",), *(("logs", "--prefix", pod) for pod in pods)]
        return "\n".join(attempt("kubectl", own, *arguments).stdout for arguments in asked)


def _pid():
    return (folder() / "pid").read_text().strip()


def inside():
    """The start of a command that runs in the cluster's network, with the host's files and processes."""
    return ["nsenter", f"--target={_pid()}", "--net"]


def free_port():
    """A port for a server on `NODE_ADDRESS`."""
    code = f"import socket; print(socket.create_server(('{NODE_ADDRESS}', 0)).getsockname()[1])"
    return int(subprocess.check_output([*inside(), sys.executable, "-IS", "-c", code]))


@contextmanager
def forward(host, port, pid=None):
    """Yield a port on the host's loopback that leads to a pod's or a Service's address.

    Unlike `kubectl port-forward`, it sends each connection through the Service, and outlives any pod.
    With `pid`, the address is in that process's network instead.
    """
    relay = [sys.executable, "-IS", Path(__file__).with_name("relay.py"), pid or _pid(), host, str(port)]
    with subprocess.Popen(["setpriv", "--pdeathsig=KILL", *relay], stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


def _import_output_of(argv):
    ctr = ["nsenter", f"--target={_pid()}", "--mount", "--pid", folder() / "tools/debian/usr/bin/ctr"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as source:
        load = [*ctr, "--namespace=k8s.io", "images", "import", "-"]
        done = subprocess.run(load, stdin=source.stdout, capture_output=True, text=True, check=False)
    assert (source.returncode, done.returncode) == (0, 0), done.stderr


def import_from_docker(name):
    """Import an image of the engine's, and return the name that pods know it by."""
    known_as = f"localhost/{name}:test"
    subprocess.run(["docker", "tag", name, known_as], check=True)
    _import_output_of(["docker", "save", known_as])
    return known_as


def import_root(root, name, **config):
    """Import a folder as an image, and return the name that pods know it by.

    `config` has the fields of an OCI image's configuration, such as `Env` and `Cmd`.
    """
    known_as = f"localhost/{name}:test"
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        subprocess.run(["tar", "--numeric-owner", "-cf", scratch / "layer.tar", "-C", root, "."], check=True)
        with (scratch / "layer.tar").open("rb") as layer:
            digest = hashlib.file_digest(layer, "sha256").hexdigest()
        image = {
            "os": "linux",
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        manifest = [{"Config": "config.json", "RepoTags": [known_as], "Layers": ["layer.tar"]}]
        (scratch / "config.json").write_text(json.dumps(image))
        (scratch / "manifest.json").write_text(json.dumps(manifest))
        _import_output_of(["tar", "-c", "-C", scratch, "manifest.json", "config.json", "layer.tar"])
    return known_as


def _import_busybox():
    with tempfile.TemporaryDirectory() as root:
        Path(root).chmod(0o755)
        (programs := Path(root, "bin")).mkdir()
        busybox = shutil.copy(folder() / "tools/debian/usr/bin/busybox", programs)
        subprocess.run([busybox, "--install", programs], check=True)
        import_root(root, "busybox", Env=["PATH=/bin"], Cmd=["sleep", "2147483647"])


if __name__ == "__main__":
    _import_busybox()
