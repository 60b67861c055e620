"""pip, with a volume to install into."""

import io
import os
import zipfile

import pytest

from tests.support.client import SMALL
from tests.support.volumes import new_volume

pytestmark = pytest.mark.root


def wheel(size):
    files = {
        "large/__init__.py": "def main(): print('ran')",
        "large/weights": os.urandom(size),
        "large-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: large\nVersion: 1\n",
        "large-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "large-1.dist-info/entry_points.txt": "[console_scripts]\nlarge = large:main\n",
        "large-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


async def test_a_wheel_that_is_larger_than_the_disk_goes_to_a_volume_and_serves_other_sessions(operator):
    volume = await new_volume(operator, size_mb=200)
    await volume.upload("large-1-py3-none-any.whl", wheel((SMALL["disk_mb"] + 8) << 20))
    box = await operator.create(limits=SMALL, volumes=[volume.mount(packages=True)])
    # Over HTTP, so that pip has to download it too.
    await box.text(f"""
import functools, http.server, threading
handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory='{volume.mounted_at}')
index = http.server.HTTPServer(('127.0.0.1', 8000), handler)
threading.Thread(target=index.serve_forever, daemon=True).start()
""")
    installed = await box.text("%pip install --no-index http://127.0.0.1:8000/large-1-py3-none-any.whl")
    assert "Successfully installed large-1" in installed
    assert volume.mounted_at in await box.text("import large; large.__file__")
    assert await box.text("import os; os.listdir()") == "[]"

    other = await operator.create(limits=SMALL, volumes=[volume.mount(packages=True, read_only=True)])
    assert await other.text("import large; large.main()\n!large") == "ran\nran"
