import os
from unittest import mock

import pytest

from interpreter.cluster.stores import open_stores
from interpreter.settings import Settings
from tests.fakes.cluster import MemoryCluster
from tests.support.stores import Stores


@pytest.fixture(scope="session")
def stores():
    with Stores() as running:
        yield running


@pytest.fixture
async def cluster(stores, tmp_path):
    """A new cluster with no node yet. Those that are added are in-memory servers."""
    async with MemoryCluster(stores, tmp_path) as made:
        yield made


@pytest.fixture
async def a(cluster):
    return await cluster.add("a")


@pytest.fixture
async def b(cluster, a):
    return await cluster.add("b")


@pytest.fixture
async def opened(cluster):
    """The cluster's stores, as a command has them."""
    with mock.patch.dict(os.environ, cluster.store_environment()):
        async with open_stores(Settings(**cluster.settings())) as stores:
            yield stores
