import pytest

from tests.support.main_job import analyse_the_penguins


@pytest.mark.quick
@pytest.mark.every_backend
async def test_analysing_the_penguins(api):
    await analyse_the_penguins(api)
