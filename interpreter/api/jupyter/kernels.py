"""The server's own state, and its kernels."""

from interpreter.api.jupyter.site import Site
from interpreter.api.routing import Json, Lenient, RequestHeaders, Routes, reply
from interpreter.models import Environment, Identifier
from interpreter.sessions.messages import timestamp

routes = Routes()
# Clients choose features by this. It is the release of Jupyter Server whose API is served.
_API_VERSION = "2.21.0"
_KERNEL = "/api/kernels/{kernel_id}"


class KernelStart(Lenient):
    name: Identifier | None = None
    env: Environment | None = None


@routes.add("GET", "/api", "read", {200: dict})
async def get_version() -> Json:
    return reply({"version": _API_VERSION})


@routes.add("GET", "/api/status", "read", {200: dict})
async def get_status(site: Site) -> Json:
    kernels = [site.describe(kernel) for kernel in site.kernels()]
    started = timestamp(site.started_at)
    return reply(
        {
            "started": started,
            "last_activity": max([started, *(kernel["last_activity"] for kernel in kernels)]),
            "kernels": len(kernels),
            "connections": sum(kernel["connections"] for kernel in kernels),
        }
    )


@routes.add("GET", "/api/kernels", "read", {200: list})
async def list_kernels(site: Site) -> Json:
    return reply([site.describe(kernel) for kernel in site.kernels()])


@routes.add("POST", "/api/kernels", "run", {201: dict})
async def start_kernel(site: Site, body: KernelStart, headers: RequestHeaders) -> Json:
    # jupyter_server's gateway client does not name itself, but always does both of these.
    by_gateway = body.env is not None and headers.user_agent.startswith("Tornado")
    kernel = await site.start(body.name, body.env or {}, by_gateway=by_gateway)
    return reply(site.describe(kernel), 201, site.url(f"/api/kernels/{kernel.id}"))


@routes.add("GET", _KERNEL, "read", {200: dict})
async def get_kernel(site: Site, kernel_id: str) -> Json:
    return reply(site.describe(site.kernel(kernel_id)))


@routes.add("DELETE", _KERNEL, "run", {204: None})
async def delete_kernel(site: Site, kernel_id: str) -> None:
    await site.shut_down(site.kernel(kernel_id))


@routes.add("POST", _KERNEL + "/interrupt", "run", {204: None})
async def interrupt_kernel(site: Site, kernel_id: str) -> None:
    kernel = site.kernel(kernel_id)
    await kernel.session.kernels.interrupt(kernel.id)


@routes.add("POST", _KERNEL + "/restart", "run", {200: dict})
async def restart_kernel(site: Site, kernel_id: str) -> Json:
    kernel = site.kernel(kernel_id)
    await kernel.session.kernels.restart(kernel.id, by_jupyter=True)
    return reply(site.describe(kernel), 200, site.url(f"/api/kernels/{kernel.id}"))
