import pytest

from tests.support.jupyter import channels


@pytest.fixture
async def kernel(api, shared):
    """A client of the shared session's kernel."""
    async with channels(api, shared.id) as client:
        yield client
