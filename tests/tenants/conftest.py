import pytest

from tests.support.origin import origin
from tests.support.tenants import new_tenant


@pytest.fixture
async def tenant(api):
    async with new_tenant(api) as made:
        yield made


@pytest.fixture
def plain():
    with origin() as server:
        yield server


@pytest.fixture
def secure():
    with origin("https") as server:
        yield server
