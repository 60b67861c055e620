import io
import os
import random
from pathlib import Path

from tests.support.client import eventually
from tests.support.container_images import USABLE, ContainerImage, archive


def noise(size, seed=0):
    """Bytes that no compression shrinks."""
    return random.Random(seed).randbytes(size)


def large_image():
    """One whose last layer a `SlowRoute` holds."""
    return ContainerImage([USABLE, {"data": noise(500_000)}])


async def pull(api, source, name="task", query="", **fields):
    return await api.request("POST", f"/v1/images{query}", {"name": name, "source": source, **fields})


async def upload(api, content, name="task", query=""):
    body = content if isinstance(content, bytes) else archive(content)
    return await api.request("PUT", f"/v1/images/{name}{query}", data=io.BytesIO(body))


async def names(api):
    return [image["name"] for image in (await api.request("GET", "/v1/images")).expect(200)["items"]]


async def once_ended(api, name="task"):
    async def has_ended():
        image = (await api.request("GET", f"/v1/images/{name}")).expect(200)
        return image["state"] != "importing" and image

    return await eventually(has_ended)


def root_of(assets, image):
    return assets / "images" / image["digest"].removeprefix("sha256:") / "root"


def stored(assets):
    """The images, layers and scratch folders among a server's assets."""
    found = [*assets.glob("images/*"), *assets.glob("images/layers-1/*")]
    return sorted(path for path in found if path.is_dir() and path.name not in ("layers-1", "names"))


def tree(root):
    """Each file's content and each link's target by its path, with None for a folder."""
    found = {}
    for path in (Path(folder, name) for folder, folders, files in os.walk(root) for name in folders + files):
        content = str(path.readlink()) if path.is_symlink() else None if path.is_dir() else path.read_bytes()
        found[str(path.relative_to(root))] = content
    return found
