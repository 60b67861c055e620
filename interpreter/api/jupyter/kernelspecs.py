"""Kernelspecs: one for each image and language."""

from urllib.parse import quote

from interpreter.api.jupyter.site import Site
from interpreter.api.routing import Document, Json, Routes, reply
from interpreter.errors import NotFound
from interpreter.sessions.image_catalog import Kernelspec

routes = Routes()


def _find(site: Site, name: str) -> Kernelspec:
    if (kernelspec := site.kernelspecs().get(name.lower())) is None:
        raise NotFound("kernelspec_not_found", f"Kernel spec {name[:128]} not found. List the kernelspecs.")
    return kernelspec


def _describe(site: Site, name: str, kernelspec: Kernelspec) -> dict[str, object]:
    spec = kernelspec.image.kernelspecs[kernelspec.name].model_dump(exclude={"transport"})
    if name != kernelspec.name:
        spec["display_name"] += f" ({kernelspec.image.name})"
    resources = {
        logo.removesuffix(".png"): site.base_path + site.url(quote(f"/kernelspecs/{name}/{logo}"))
        for logo in site.manager.catalog.kernel_logos(*kernelspec)
    }
    return {"name": name, "spec": {**spec, "metadata": {"debugger": False}}, "resources": resources}


@routes.add("GET", "/api/kernelspecs", "read", {200: dict})
async def list_kernelspecs(site: Site) -> Json:
    described = {name: _describe(site, name, kernelspec) for name, kernelspec in site.kernelspecs().items()}
    return reply({"default": "python3", "kernelspecs": described})


@routes.add("GET", "/api/kernelspecs/{name}", "read", {200: dict})
async def get_kernelspec(site: Site, name: str) -> Json:
    return reply(_describe(site, name.lower(), _find(site, name)))


@routes.add("GET", "/kernelspecs/{name}/{logo}", "read", {200: bytes})
async def get_logo(site: Site, name: str, logo: str) -> Document:
    if (png := site.manager.catalog.kernel_logos(*_find(site, name)).get(logo)) is None:
        raise NotFound("file_not_found", "The kernelspec has no such logo. See its resources.")
    return Document("image/png", png)
