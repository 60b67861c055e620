import pytest

from tests.support.client import SMALL


@pytest.fixture
async def root_box(api):
    """A session of its own with root, and 32 MB for changes to the image."""
    return await api.create(root=True, limits=SMALL)
