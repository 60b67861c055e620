"""The notebook and the guide on data, as they are written."""

import asyncio
import zipfile

import pytest

from tests.jupyter.test_clients import NBCLIENT, NOTEBOOKS, execute, kinds
from tests.support.aws import KEY_ID, S3Server, aws_secret
from tests.support.client import printed
from tests.support.databases import Postgres
from tests.support.server import TOKEN
from tests.support.tenants import new_tenant
from tests.support.volumes import new_volume
from tests.test_examples import blocks

pytestmark = pytest.mark.root


async def test_the_notebook_takes_a_table_from_postgresql_through_a_volume_to_s3(operator, tmp_path):
    with Postgres(has_tls=False) as postgres, S3Server("http") as s3:
        async with new_tenant(operator) as tenant:
            await tenant.set_secret("PASSWORD", postgres.password, postgres.place)
            secret = aws_secret(s3, endpoint_url=s3.url)
            (await operator.request("PUT", f"{tenant.path}/secrets/AWS", secret)).expect(200)
            await tenant.allow(s3.place, tcp=[postgres.rule("sales")])
            api = await tenant.client()
            volume = await new_volume(api, name="sales")
            box = await api.create(volumes=[volume.mount()], env={"BUCKET": s3.new_bucket()})
            arguments = (NBCLIENT, NOTEBOOKS / "data.ipynb", api.server, tmp_path, f"/s/{box.id}", api.token)
            _, outputs = await asyncio.to_thread(execute, *arguments)
            assert ("error" in kinds(outputs), printed(outputs, "stderr")) == (False, ""), outputs
            assert printed(outputs).endswith("['reports/regions.parquet']\nIn all: 9900000\n")
            assert KEY_ID not in printed(outputs)
            assert await volume.names("orders") == [f"{number}.parquet" for number in range(4)]


def test_the_guides_programs(volume_server, monkeypatch, tmp_path):
    monkeypatch.setenv("CELLBLOCK_URL", volume_server.url)
    monkeypatch.setenv("CELLBLOCK_TOKEN", TOKEN)
    monkeypatch.chdir(tmp_path)
    programs = [block for block in blocks("data.md", "python") if block.startswith("from interpreter")]
    for program in programs:
        exec(program, {})
    assert len(programs) == 3
    assert zipfile.ZipFile("results.zip").read("2026/summary.csv") == b"a,b\n"
