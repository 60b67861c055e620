import pytest

from tests.support import docker


@pytest.fixture
def backend_name():
    return "docker"


@pytest.fixture
def base_image(once):
    once("base-image", docker.make_base_image)
    return docker.BASE
