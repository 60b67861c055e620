"""What the other tests take for granted about `.ci/kubernetes`."""

import os
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.support import kubernetes

pytestmark = [pytest.mark.kubernetes, pytest.mark.thorough]


def test_a_pod_under_gvisor_is_reached_through_its_service(namespace, runtime_class):
    serve = "dmesg >/index.html && exec httpd -f -p 80 -h /"
    container = {"name": "web", "image": kubernetes.BUSYBOX, "command": ["sh", "-c", serve]}
    container["readinessProbe"] = {"httpGet": {"port": 80}, "periodSeconds": 1}
    metadata = {"name": "web", "labels": {"app": "web"}}
    spec = {"runtimeClassName": runtime_class, "containers": [container]}
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    namespace.kubectl("expose", "pod/web", "--port=80")
    namespace.kubectl("wait", "--for=condition=Ready", "pod/web", "--timeout=100s")
    address = namespace.get("service/web")["spec"]["clusterIP"]
    retrying = ["curl", "-fs", "--noproxy", "*", "--retry", "60", "--retry-delay", "1", "--retry-all-errors"]
    assert b"gVisor" in subprocess.check_output([*kubernetes.inside(), *retrying, "-m", "1", address])
    with kubernetes.forward(address, 80) as port, urllib.request.urlopen(f"http://127.0.0.1:{port}") as page:
        assert b"gVisor" in page.read()


def test_a_second_cluster_runs_beside_this_one_and_leaves_nothing():
    def cgroups():
        return {
            path for path, _, _ in os.walk("/sys/fs/cgroup") if "cellblock-kubernetes-" in Path(path).name
        }

    before = cgroups()
    show = 'kubectl get nodes --output=name && echo "$PRIVATE_KUBERNETES"'
    node, folder = subprocess.check_output(
        [kubernetes.ROOT / ".ci/kubernetes", "with", "sh", "-c", show]
    ).split()
    assert node == b"node/node"
    assert not Path(folder.decode()).parent.exists()
    assert cgroups() <= before
    assert kubernetes.run("kubectl", "get", "--raw=/readyz") == "ok"
