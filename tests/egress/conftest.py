import pytest

from tests.egress.gateway import Gateway
from tests.support.aws import S3Server, moto_server


@pytest.fixture(scope="session")
def s3():
    with S3Server() as running:
        yield running


@pytest.fixture(scope="session")
def plain_s3():
    with S3Server("http") as running:
        yield running


@pytest.fixture(scope="session")
def moto():
    with moto_server() as running:
        yield running


@pytest.fixture
def gateway(tmp_path):
    with Gateway(tmp_path) as running:
        yield running
