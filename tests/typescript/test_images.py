import pytest

from tests.support.container_images import USABLE, ContainerImage, archive, docker_save
from tests.support.registry import Registry

pytestmark = [pytest.mark.slow, pytest.mark.in_memory]


async def test_images_are_pulled_uploaded_and_deleted(project, own_server, tmp_path):
    image = ContainerImage([USABLE])
    (path := tmp_path / "image.tar").write_bytes(archive(docker_save(image)))
    with Registry() as registry:
        api = await own_server(image_registries=[registry.host])
        await project.run(
            api.server, "images", "pullAndUpload", ARCHIVE=path, SOURCE=registry.push("a:1", image)
        )
