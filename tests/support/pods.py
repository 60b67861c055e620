"""What the kubernetes backend needs in the private Kubernetes: an image, and a namespace with few rights."""

import json
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from interpreter import settings
from interpreter.sandbox.ownership import OWNER, container_name, owner_id
from interpreter.sandbox.provision import image_library
from tests.support import kubernetes

# As docs/kubernetes-backend.md has them.
POD_RULES = [
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["create", "delete", "get", "list", "watch"]},
    {"apiGroups": [""], "resources": ["pods/attach"], "verbs": ["create", "get"]},
]
CLASS_RULES = [{"apiGroups": ["node.k8s.io"], "resources": ["runtimeclasses"], "verbs": ["get"]}]
_RBAC = "rbac.authorization.k8s.io"
# Importing an image takes as long as it is large, and a kernel needs none of these.
_BULKY = """
    *duckdb* *.libs cryptography* fontTools fonts git-core lxml* matplotlib matplotlib-* networkx* numpy*
    pandas* perl plotly* preload.json pyarrow* pypdfium2* reportlab* scikit* scipy* sklearn
    statsmodels* sympy*
"""


def import_default_image(*, is_whole):
    """Import the default image, or only as much of it as a kernel needs. Return its name for pods."""
    library = image_library(settings.load())
    digest = library.ensure("default", print).digest
    # A cluster that is kept between runs may have it already.
    if not (note := kubernetes.folder() / f"imported-{digest}-{is_whole}").exists():
        note.write_text(_import(library.root(digest), is_whole))
    return note.read_text()


def _import(root, is_whole):
    config = {"Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "GREETING=hello"]}
    if is_whole:
        return kubernetes.import_root(root, "kernel-whole", **config)

    def bulky(folder, names):
        if Path(folder) == root / "usr/lib/locale":
            return set(names) - {"C.utf8"}
        is_near_top = Path(folder).name in ("dist-packages", "share", "lib", "cellblock", "x86_64-linux-gnu")
        found = shutil.ignore_patterns(*_BULKY.split())(folder, names) if is_near_top else set()
        return found - {"pyzmq.libs"}

    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(root, Path(scratch, "root"), symlinks=True, ignore=bulky)
        return kubernetes.import_root(copy, "kernel", Volumes={"/srv": {}}, **config)


def grant_rights(namespace, account):
    """Give a service account the documented rights, and no others."""
    named = {"apiVersion": f"{_RBAC}/v1", "metadata": {"name": namespace.name}}
    subjects = [{"kind": "ServiceAccount", "name": account, "namespace": namespace.name}]
    objects = []
    for kind, rules in (("Role", POD_RULES), ("ClusterRole", CLASS_RULES)):
        binding = {"subjects": subjects, "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": namespace.name}}
        objects += [{**named, "kind": kind, "rules": rules}, {**named, "kind": f"{kind}Binding", **binding}]
    namespace.apply(*objects)


def processes_of(namespace_name, sandbox_id):
    """The host's processes in the cgroup of a sandbox's pod."""
    uid = kubernetes.Namespace(namespace_name).get("pod", container_name(sandbox_id))["metadata"]["uid"]
    found = []
    for process in psutil.Process(int((kubernetes.folder() / "pid").read_text())).children(recursive=True):
        with suppress(OSError):
            found += [process] * (uid in Path(f"/proc/{process.pid}/cgroup").read_text())
    return found


class SandboxNamespace(kubernetes.Namespace):
    """A namespace that allows no privileged pod, and an account with only the documented rights in it."""

    def __init__(self, folder, image):
        super().__init__(f"pods-{secrets.token_hex(4)}")
        labels = {"pod-security.kubernetes.io/enforce": "baseline"}
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name, "labels": labels}},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "server"}},
        )
        grant_rights(self, "server")
        self.kubectl("wait", "--for=create", "serviceaccount/default")
        (folder / "token").write_text(self.kubectl("create", "token", "server", "--duration=24h"))
        self.port = int((kubernetes.folder() / "port").read_text())
        self.settings = {
            "backend": "kubernetes",
            "runtime_class": kubernetes.RUNTIME_CLASS,
            "kubernetes_images": f"default={image}",
            "kubernetes_namespace": self.name,
            "kubernetes_url": f"https://127.0.0.1:{self.port}",
            "kubernetes_token_path": folder / "token",
            "kubernetes_ca_path": kubernetes.folder() / "ca.pem",
        }

    def pods_of(self, data_dir):
        """The pods that a data folder owns, by name."""
        found = self.get("pods", f"--selector={OWNER}={owner_id(data_dir)}")["items"]
        return {pod["metadata"]["name"]: pod for pod in found}

    def create(self, manifest):
        return json.loads(self.kubectl("create", "--filename=-", "--output=json", input=json.dumps(manifest)))

    def remove(self):
        self.kubectl("delete", "pods", "--all", "--now", "--wait=false")
        self.kubectl("delete", "namespace,clusterrole,clusterrolebinding", self.name, "--wait=false")


@pytest.fixture(scope="session")
def sandbox_namespace(tmp_path_factory, once, second_runsc):
    """Tests share it, as servers may. The RuntimeClass needs the second runsc."""
    image = once("kernel-in-kubernetes", lambda: import_default_image(is_whole=False))
    own = SandboxNamespace(tmp_path_factory.mktemp("account"), image)
    yield own
    own.remove()


@pytest.fixture(scope="session")
def whole_image(once):
    """The default image with all its libraries. It takes long to import, so only for `thorough` tests."""
    return once("whole-kernel-in-kubernetes", lambda: import_default_image(is_whole=True))
