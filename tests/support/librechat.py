"""A user of LibreChat, as bare requests in the form that its server sends."""

import base64
import json

import aiohttp

from tests.support.client import Response
from tests.support.server import TOKEN


def jwt(**claims):
    parts = ({"alg": "EdDSA", "typ": "JWT"}, {"iss": "librechat", "aud": "codeapi", **claims}, "signature")
    return ".".join(base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") for p in parts)


def refs(uploaded, kind="user"):
    """What LibreChat passes to /exec for the files of an upload."""
    batch = {"storage_session_id": uploaded["storage_session_id"], "kind": kind}
    batch |= {"version": 1} if kind == "skill" else {}
    return [{"id": file["fileId"], "name": file["filename"], **batch} for file in uploaded["files"]]


def ids(file):
    return f"{file['storage_session_id']}/{file['id']}"


class User:
    def __init__(self, server, name, token=TOKEN, *, has_jwt=True, tenant="legacy"):
        self.url, self.name = f"{server.url}/t/{token}/librechat", name
        self.headers = {"Authorization": f"Bearer {jwt(sub=name, tenant_id=tenant)}"} if has_jwt else {}

    async def request(self, method, path, headers=None, **options):
        options |= {"headers": self.headers | (headers or {}), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.request(method, self.url + path, **options) as response:
            return Response(response.status, response.headers, await response.read())

    async def run(self, code, hint="chat", lang="bash", **fields):
        body = {"lang": lang, "code": code, "runtime_session_hint": hint, **fields}
        return (await self.request("POST", "/exec", json=body)).expect(200)

    async def send(self, files, kind="user"):
        form = aiohttp.FormData({"kind": kind, "id": self.name}, quote_fields=False)
        for name, content in files.items():
            form.add_field("file", content, filename=name)
        return await self.request("POST", "/upload/batch", {"User-Id": self.name}, data=form)

    async def upload(self, files, kind="user"):
        return refs((await self.send(files, kind)).expect(200), kind)

    async def fetch(self, file):
        return await self.request("GET", f"/download/{ids(file)}?kind=user&id={self.name}")

    async def download(self, file):
        response = await self.fetch(file)
        assert response.status == 200, response.body
        return response.body

    async def describe(self, file):
        return await self.request("GET", f"/sessions/{ids(file).replace('/', '/objects/')}")
