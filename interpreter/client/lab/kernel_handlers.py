"""Jupyter's routes for kernelspecs, kernels and notebook sessions."""

import aiohttp
from jupyter_server.auth.decorator import authorized
from tornado.web import authenticated

from interpreter.client.lab.base_handlers import JsonHandler, SessionHandler
from interpreter.client.lab.channels import ChannelsSocket
from interpreter.client.lab.kernels import KernelChoice, Kernels, NotebookRequest
from interpreter.client.lab.remote import LabError

# What these match goes into the server's URLs as it is.
_ID, _NAME = r"([0-9A-Za-z-]+)", r"([0-9A-Za-z_][0-9A-Za-z_.-]*)"


class _StartRequest(KernelChoice):
    path: str | None = None


class _KernelsHandler(JsonHandler):
    auth_resource = "kernels"

    @property
    def kernels(self) -> Kernels:
        kernels: Kernels = self.settings["cellblock_kernels"]
        return kernels

    def reply_created(self, collection: str, model: dict[str, object]) -> None:
        self.set_header("Location", f"{self.base_url}api/{collection}/{model['id']}")
        self.reply(model, 201)


class KernelspecsHandler(_KernelsHandler):
    auth_resource = "kernelspecs"

    @authenticated
    @authorized
    async def get(self, name: str | None = None) -> None:
        listed = await self.kernels.kernelspecs(self.base_url)
        if name and name not in listed["kernelspecs"]:
            raise LabError(404, "kernelspec_not_found", f"The session has no kernelspec {name[:128]!r}.")
        self.reply(listed["kernelspecs"][name] if name else listed)


class LogoHandler(SessionHandler):
    auth_resource = "kernelspecs"

    @authenticated
    @authorized
    async def get(self, name: str, logo: str) -> None:
        png = await self.remote.download(f"/kernelspecs/{name}/{logo}", aiohttp.ClientResponse.read)
        self.set_header("Content-Type", "image/png")
        self.finish(png)


class KernelListHandler(_KernelsHandler):
    @authenticated
    @authorized
    async def get(self) -> None:
        self.reply(await self.kernels.list_all())

    @authenticated
    @authorized
    async def post(self) -> None:
        request = self.body_as(_StartRequest)
        kernel_id = await self.kernels.start(request.name, request.path or "")
        self.reply_created("kernels", await self.kernels.get(kernel_id))


class KernelHandler(_KernelsHandler):
    @authenticated
    @authorized
    async def get(self, kernel_id: str) -> None:
        try:
            self.reply(await self.kernels.get(kernel_id))
        except LabError as error:
            # Lab asks this when a socket fails. Any status but 503 has it give the kernel up for dead.
            raise LabError(503, error.code, error.message) if error.status_code == 502 else error from None

    @authenticated
    @authorized
    async def delete(self, kernel_id: str) -> None:
        await self.kernels.shut_down(kernel_id)
        self.reply(None, 204)


class KernelActionHandler(_KernelsHandler):
    @authenticated
    @authorized
    async def post(self, kernel_id: str, action: str) -> None:
        if action == "restart":
            self.reply(await self.kernels.restart(kernel_id))
        else:
            await self.kernels.interrupt(kernel_id)
            self.reply(None, 204)


class NotebookListHandler(_KernelsHandler):
    auth_resource = "sessions"

    @authenticated
    @authorized
    async def get(self) -> None:
        self.reply(await self.kernels.notebooks())

    @authenticated
    @authorized
    async def post(self) -> None:
        self.reply_created("sessions", await self.kernels.open_notebook(self.body_as(NotebookRequest)))


class NotebookHandler(_KernelsHandler):
    auth_resource = "sessions"

    @authenticated
    @authorized
    async def get(self, notebook_id: str) -> None:
        self.reply(await self.kernels.notebook(notebook_id))

    @authenticated
    @authorized
    async def patch(self, notebook_id: str) -> None:
        self.reply(await self.kernels.change_notebook(notebook_id, self.body_as(NotebookRequest)))

    @authenticated
    @authorized
    async def delete(self, notebook_id: str) -> None:
        await self.kernels.close_notebook(notebook_id)
        self.reply(None, 204)


ROUTES = [
    ("/api/kernelspecs", KernelspecsHandler),
    (f"/api/kernelspecs/{_NAME}", KernelspecsHandler),
    (f"/kernelspecs/{_NAME}/{_NAME}", LogoHandler),
    ("/api/kernels", KernelListHandler),
    (f"/api/kernels/{_ID}", KernelHandler),
    (f"/api/kernels/{_ID}/(restart|interrupt)", KernelActionHandler),
    (f"/api/kernels/{_ID}/channels", ChannelsSocket),
    ("/api/sessions", NotebookListHandler),
    (f"/api/sessions/{_ID}", NotebookHandler),
]
