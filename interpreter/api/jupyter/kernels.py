"""Jupyter's /api, /api/status and /api/kernels."""

from interpreter.api.jupyter.scope import JupyterScope
from interpreter.api.routing import JsonReply, LenientModel, RequestHeaders, Routes, json_reply
from interpreter.models import Environment, Identifier
from interpreter.sessions.messages import timestamp

routes = Routes()
# Clients choose features by this. It is the release of Jupyter Server whose API is served.
_API_VERSION = "2.21.0"
_KERNEL = "/api/kernels/{kernel_id}"


class StartKernelRequest(LenientModel):
    """The body of POST /api/kernels."""

    name: Identifier | None = None
    env: Environment | None = None


@routes.add("GET", "/api", "read", {200: dict})
async def get_version() -> JsonReply:
    return json_reply({"version": _API_VERSION})


@routes.add("GET", "/api/status", "read", {200: dict})
async def get_status(scope: JupyterScope) -> JsonReply:
    kernels = await scope.describe_all()
    started = timestamp(scope.started_at)
    return json_reply(
        {
            "started": started,
            "last_activity": max([started, *(kernel["last_activity"] for kernel in kernels)]),
            "kernels": len(kernels),
            "connections": sum(kernel["connections"] for kernel in kernels),
        }
    )


@routes.add("GET", "/api/kernels", "read", {200: list})
async def list_kernels(scope: JupyterScope) -> JsonReply:
    return json_reply(await scope.describe_all())


@routes.add("POST", "/api/kernels", "run", {201: dict})
async def start_kernel(scope: JupyterScope, body: StartKernelRequest, headers: RequestHeaders) -> JsonReply:
    # jupyter_server's gateway client does not name itself, but always sends `env`, through Tornado.
    by_gateway = body.env is not None and headers.user_agent.startswith("Tornado")
    kernel = await scope.start_kernel(body.name, body.env or {}, by_gateway=by_gateway)
    return json_reply(scope.describe(kernel), 201, scope.url(f"/api/kernels/{kernel.id}"))


@routes.add("GET", _KERNEL, "read", {200: dict})
async def get_kernel(scope: JupyterScope, kernel_id: str) -> JsonReply:
    return json_reply(scope.describe(await scope.kernel(kernel_id)))


@routes.add("DELETE", _KERNEL, "run", {204: None})
async def delete_kernel(scope: JupyterScope, kernel_id: str) -> None:
    await scope.shut_down(await scope.kernel(kernel_id))


@routes.add("POST", _KERNEL + "/interrupt", "run", {204: None})
async def interrupt_kernel(scope: JupyterScope, kernel_id: str) -> None:
    kernel = await scope.kernel(kernel_id)
    await kernel.session.kernels.interrupt(kernel.id)


@routes.add("POST", _KERNEL + "/restart", "run", {200: dict})
async def restart_kernel(scope: JupyterScope, kernel_id: str) -> JsonReply:
    kernel = await scope.kernel(kernel_id)
    await kernel.session.kernels.restart(kernel.id, by_jupyter=True)
    return json_reply(scope.describe(kernel), 200, scope.url(f"/api/kernels/{kernel.id}"))
