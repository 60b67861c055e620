"""A server's first start, which obtains runsc and builds the image. CI does it while it lints."""

import tempfile
from pathlib import Path

from tests.support.server import Server

with (
    tempfile.TemporaryDirectory() as folder,
    Server(Path(folder), use_templates=False, pool_size=0) as server,
):
    assert server.errors() == []
