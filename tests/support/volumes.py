"""A volume, through the plain HTTP client."""

import uuid
from urllib.parse import quote


class Volume:
    def __init__(self, api, volume):
        self.api, self.volume, self.name = api, volume, volume["name"]
        self.path, self.mounted_at = f"/v1/volumes/{self.name}", f"/mnt/volumes/{self.name}"

    def mount(self, **options):
        return {"name": self.name, **options}

    async def box(self, **options):
        """A session that mounts it, and has its path in `V`."""
        return await self.api.create(volumes=[self.mount(**options)], env={"V": self.mounted_at})

    async def file(self, method, path, query="", **options):
        return await self.api.request(method, f"{self.path}/files/{quote(path, safe='')}{query}", **options)

    async def upload(self, path, data):
        return (await self.file("PUT", path, data=data)).expect(200)

    async def download(self, path):
        response = await self.file("GET", path)
        assert response.status == 200, response.body
        return response.body

    async def delete(self, path):
        (await self.file("DELETE", path, "?recursive=true")).expect(204)

    async def names(self, path=""):
        page = (await self.api.request("GET", f"{self.path}/files?path={path}")).expect(200)
        return [entry["name"] for entry in page["items"]]


async def new_volume(api, **fields):
    request = {"name": f"v{uuid.uuid4().hex[:8]}", "size_mb": 16, **fields}
    return Volume(api, (await api.request("POST", "/v1/volumes", request)).expect(201))
