"""Jupyter's /api/kernelspecs: one kernelspec for each image and language."""

from urllib.parse import quote

from interpreter.api.jupyter.scope import JupyterScope
from interpreter.api.routing import BytesReply, JsonReply, Routes, json_reply
from interpreter.errors import NotFound
from interpreter.sessions.image_catalog import Kernelspec

routes = Routes()


async def _find(scope: JupyterScope, name: str) -> Kernelspec:
    if (kernelspec := (await scope.kernelspecs()).get(name.lower())) is None:
        raise NotFound("kernelspec_not_found", f"Kernel spec {name[:128]} not found. List the kernelspecs.")
    return kernelspec


def _describe(scope: JupyterScope, name: str, kernelspec: Kernelspec) -> dict[str, object]:
    spec = kernelspec.image.kernelspecs[kernelspec.name].model_dump(exclude={"transport"})
    if name != kernelspec.name:
        spec["display_name"] += f" ({kernelspec.image.name})"
    resources = {
        logo.removesuffix(".png"): scope.base_path + scope.url(quote(f"/kernelspecs/{name}/{logo}"))
        for logo in scope.manager.catalog.kernel_logos(*kernelspec)
    }
    return {"name": name, "spec": {**spec, "metadata": {"debugger": False}}, "resources": resources}


@routes.add("GET", "/api/kernelspecs", "read", {200: dict})
async def list_kernelspecs(scope: JupyterScope) -> JsonReply:
    kernelspecs = await scope.kernelspecs()
    described = {name: _describe(scope, name, kernelspec) for name, kernelspec in kernelspecs.items()}
    return json_reply({"default": "python3" if "python3" in described else "bash", "kernelspecs": described})


@routes.add("GET", "/api/kernelspecs/{name}", "read", {200: dict})
async def get_kernelspec(scope: JupyterScope, name: str) -> JsonReply:
    return json_reply(_describe(scope, name.lower(), await _find(scope, name)))


@routes.add("GET", "/kernelspecs/{name}/{logo}", "read", {200: bytes})
async def get_logo(scope: JupyterScope, name: str, logo: str) -> BytesReply:
    if (png := scope.manager.catalog.kernel_logos(*await _find(scope, name)).get(logo)) is None:
        raise NotFound("file_not_found", "The kernelspec has no such logo. See its resources.")
    return BytesReply("image/png", png)
