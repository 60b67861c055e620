import pytest

from tests.support.registry import Registry, SlowRoute


@pytest.fixture(scope="session")
def registry():
    with Registry() as running:
        yield running


@pytest.fixture(scope="session")
def private_registry():
    with Registry(needs_login=True) as running:
        yield running


@pytest.fixture
def slow_route(registry):
    with SlowRoute(registry) as route:
        yield route


@pytest.fixture
async def operator(own_memory_server, registry, private_registry, slow_route):
    """A server that really pulls and unpacks images, and only pretends to run them."""
    hosts = [registry.host, private_registry.host, slow_route.host]
    return await own_memory_server(image_registries=hosts, collect_after_s=2)
