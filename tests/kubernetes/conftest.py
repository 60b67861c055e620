"""Fixtures for tests on the private Kubernetes, which tests/support/kubernetes.py describes.

Mark such a test `kubernetes`. All workers of a run share one cluster, so work in a `namespace`, and import an
image through `once`. The node has only the host's cores, so let pods request little CPU.
"""

import secrets

import pytest

from tests.support import kubernetes


@pytest.fixture
def namespace():
    """A namespace of the test's own. If the test fails, its output has the pods' logs and events."""
    own = kubernetes.Namespace(f"test-{secrets.token_hex(4)}")
    own.kubectl("create", "namespace", own.name)
    own.kubectl("wait", "--for=create", "serviceaccount/default")
    yield own
    print(own.report())
    own.kubectl("delete", "deployments,replicasets,pods", "--all", "--now", "--wait=false")
    own.kubectl("delete", "namespace", own.name, "--wait=false")


@pytest.fixture
def runtime_class(second_runsc):
    """The name of gVisor's RuntimeClass. Without a second runsc there is none, and the test is left out."""
    return kubernetes.RUNTIME_CLASS
