import pytest

from tests.support import docker


@pytest.fixture
def backend_name():
    return "docker"


@pytest.fixture
def base_image(once):
    return docker.base_image(once)


@pytest.fixture
def server_image(once):
    return docker.server_image(once)
