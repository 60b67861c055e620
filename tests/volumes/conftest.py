import json
import os
import tempfile
from contextlib import ExitStack

import pytest

from tests.conftest import SHARED
from tests.support.client import connect
from tests.support.server import Server
from tests.support.volumes import new_volume


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operator")
    (folder / "private.txt").write_text("the operator's own")
    (shared := folder / "shared").mkdir(mode=0o777)
    (shared / "rates.csv").write_text("eur,1.1\n")
    (shared / "out").symlink_to("../private.txt")
    (shared / "absolute").symlink_to(folder / "private.txt")
    shared.chmod(0o777)
    return shared


@pytest.fixture(scope="session")
def volume_servers(tmp_path_factory, shared_folder):
    """Servers of their own, as the template for volumes would upset tests that count templates."""
    started = {}

    def server_on(backend, usual):
        if backend not in started:
            folders = json.dumps([{"name": "reference", "path": str(shared_folder)}])
            options = {"backend": backend, "pool_size": 0, "shared_folders": folders, **SHARED}
            if backend == "docker" and (seen_by_engine := os.environ.get("ENGINE_SHARED_DIR")):
                options["volumes_dir"] = tempfile.mkdtemp(dir=seen_by_engine)
            own = Server(tmp_path_factory.mktemp("volumes"), command=None, **options)
            if backend == "runsc":
                own.copy_templates_from(usual)
            started[backend] = stack.enter_context(own).wait_for_stock()
        return started[backend]

    with ExitStack() as stack:
        yield server_on
    for own in started.values():
        # A subpath that becomes a link between the check and the mount fails the start, as it should.
        errors = [error for error in own.errors() if "mounted: Not a directory" not in error.get("why", "")]
        assert errors == own.mounts() == own.sandboxes() == []


@pytest.fixture
def volume_server(volume_servers, backend_name, server):
    return volume_servers(backend_name, server)


@pytest.fixture
async def operator(volume_server):
    async with connect(volume_server) as client:
        yield client
        for kind in ("sessions", "snapshots", "volumes"):
            for item in (await client.request("GET", f"/v1/{kind}")).json["items"]:
                await client.request("DELETE", f"/v1/{kind}/{item['id']}")


@pytest.fixture
async def volume(operator):
    return await new_volume(operator)
