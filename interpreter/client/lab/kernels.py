"""A session's kernels as Lab expects them: each notebook has its own, which starts in its folder.

Jupyter calls the tie between a document and a kernel a session. Here it is a notebook session. The server
keeps them, so a notebook finds its kernel again after Lab or the server has restarted.
"""

import asyncio
import posixpath
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import quote

from pydantic import BaseModel

from interpreter.client.lab.contents import workspace_path
from interpreter.client.lab.remote import Json, LabError, RemoteSession
from interpreter.common.limits import MAX_KERNELS

SHARED = "shared"
"""The kernelspec that stands for the session's first kernel, in which the API's cells run."""


class KernelChoice(BaseModel):
    """The id of a running kernel, or the kernelspec of one to start."""

    id: str | None = None
    name: str | None = None


class NotebookRequest(BaseModel):
    """The fields of a new notebook session, or those to change."""

    path: str | None = None
    name: str | None = None
    type: str | None = None
    kernel: KernelChoice | None = None


class Kernels:
    """Starts, lists and stops kernels, and ties documents to them."""

    def __init__(self, remote: RemoteSession) -> None:
        self._remote = remote
        # Two tabs that open one notebook must not start two kernels.
        self._changing = asyncio.Lock()

    async def kernelspecs(self, base_url: str) -> Json:
        """Return the image's kernelspecs and the shared one, with their logos at Lab's own URL."""
        await self._remote.info()
        listed: Json = await self._remote.jupyter("GET", "/api/kernelspecs")
        specs = listed["kernelspecs"]
        for name, found in specs.items():
            found["resources"] = {
                kind: f"{base_url}kernelspecs/{quote(name)}/{posixpath.basename(url)}"
                for kind, url in found["resources"].items()
            }
        first = specs[(await self._remote.jupyter("GET", f"/api/kernels/{self._remote.id}"))["name"]]
        title = f"{first['spec']['display_name']} (shared)"
        specs[SHARED] = first | {"name": SHARED, "spec": first["spec"] | {"display_name": title}}
        return listed

    def _kernel_model(self, kernel: Json) -> Json:
        return kernel | {"name": SHARED} if kernel["id"] == self._remote.id else kernel

    def _notebook_model(self, notebook: Json) -> Json:
        return notebook | {"kernel": self._kernel_model(notebook["kernel"])}

    async def list_all(self) -> list[Json]:
        return list(map(self._kernel_model, await self._remote.jupyter("GET", "/api/kernels")))

    async def get(self, kernel_id: str) -> Json:
        return self._kernel_model(await self._remote.jupyter("GET", f"/api/kernels/{kernel_id}"))

    async def start(self, kernelspec: str | None, folder: str) -> str:
        """Start a kernel in a folder of the workspace, and return its id."""
        if kernelspec == SHARED:
            return (await self._remote.info()).id
        body = {"language": kernelspec or "python", "cwd": workspace_path(folder) or None}
        try:
            return str((await self._remote.native("POST", "/kernels", body))["id"])
        except LabError as error:
            if error.code != "too_many_kernels":
                raise
            message = f"A session may have {MAX_KERNELS} kernels. Shut one down in the panel of running ones."
            raise LabError(error.status_code, error.code, message) from None

    async def interrupt(self, kernel_id: str) -> None:
        await self._remote.jupyter("POST", f"/api/kernels/{kernel_id}/interrupt")

    async def restart(self, kernel_id: str) -> Json:
        return self._kernel_model(await self._remote.jupyter("POST", f"/api/kernels/{kernel_id}/restart"))

    async def shut_down(self, kernel_id: str) -> None:
        """End a kernel and its notebook sessions. The shared kernel only loses its notebooks."""
        if kernel_id != self._remote.id:
            await self._remote.native("DELETE", f"/kernels/{kernel_id}")
            return
        for notebook in await self._notebooks_of(kernel_id):
            await self._remote.jupyter("DELETE", f"/api/sessions/{notebook['id']}")

    async def notebooks(self) -> list[Json]:
        return list(map(self._notebook_model, await self._remote.jupyter("GET", "/api/sessions")))

    async def _notebooks_of(self, kernel_id: str) -> list[Json]:
        return [notebook for notebook in await self.notebooks() if notebook["kernel"]["id"] == kernel_id]

    async def notebook(self, notebook_id: str) -> Json:
        return self._notebook_model(await self._remote.jupyter("GET", f"/api/sessions/{notebook_id}"))

    @asynccontextmanager
    async def _chosen(self, choice: KernelChoice, path: str) -> AsyncIterator[Json]:
        """Yield the field that names a document's kernel. One that was started for it ends with a failure."""
        kernel_id = choice.id or await self.start(choice.name, posixpath.dirname(path))
        try:
            yield {"kernel": {"id": kernel_id}}
        except LabError:
            if not choice.id and choice.name != SHARED:
                with suppress(LabError):
                    await self.shut_down(kernel_id)
            raise

    async def open_notebook(self, request: NotebookRequest) -> Json:
        """Return the notebook session of a path, which is made if there is none."""
        if request.path is None:
            raise LabError(400, "invalid_request", "A notebook session needs a path.")
        async with self._changing:
            for notebook in await self.notebooks():
                if notebook["path"] == request.path:
                    return notebook
            async with self._chosen(request.kernel or KernelChoice(), request.path) as kernel:
                body = request.model_dump(exclude_none=True) | kernel
                return self._notebook_model(await self._remote.jupyter("POST", "/api/sessions", body))

    async def change_notebook(self, notebook_id: str, request: NotebookRequest) -> Json:
        """Rename a notebook session or change its kernel. The old kernel ends if no other document has it."""
        route, body = f"/api/sessions/{notebook_id}", request.model_dump(exclude_none=True)
        if not body.get("kernel"):
            return self._notebook_model(await self._remote.jupyter("PATCH", route, body))
        assert request.kernel is not None
        async with self._changing:
            old = await self.notebook(notebook_id)
            async with self._chosen(request.kernel, request.path or old["path"]) as kernel:
                new = await self._remote.jupyter("PATCH", route, body | kernel)
            if not await self._notebooks_of(old["kernel"]["id"]):
                await self.shut_down(old["kernel"]["id"])
        return self._notebook_model(new)

    async def close_notebook(self, notebook_id: str) -> None:
        """End a notebook session, and its kernel unless that is the shared one."""
        kernel_id = (await self.notebook(notebook_id))["kernel"]["id"]
        if kernel_id == self._remote.id:
            await self._remote.jupyter("DELETE", f"/api/sessions/{notebook_id}")
        else:
            await self.shut_down(kernel_id)
