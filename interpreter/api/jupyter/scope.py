"""The scope of a Jupyter base URL: all of a project's kernels or, under /s/{session}, one session's."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import NamedTuple
from urllib.parse import quote

from pydantic import ValidationError

from interpreter.api.base_handlers import Services
from interpreter.errors import Invalid, NotFound
from interpreter.models import SandboxRequest, SessionRequest
from interpreter.policy.roles import Principal
from interpreter.sessions.directory import ListedKernels
from interpreter.sessions.image_catalog import Kernelspec
from interpreter.sessions.messages import Json, timestamp
from interpreter.sessions.request_checks import find_kernelspec
from interpreter.sessions.session import Session
from interpreter.sessions.state.coordinator import Elsewhere, KernelStatus, SessionStatus

_IDLE = KernelStatus()


class KernelRef(NamedTuple):
    """A kernel's id, with the session that holds it."""

    session: Session
    id: str


class JupyterScope:
    """The sessions, kernels and kernelspecs that a principal sees at one base URL.

    `pinned` is the session's name or id from /s/{session}, or None for the whole project.
    """

    def __init__(self, services: Services, principal: Principal, pinned: str | None) -> None:
        self.manager, self.started_at = services.sessions, services.started_at
        self.principal, self.pinned = principal, pinned
        self.base_path = services.settings.base_path

    def url(self, path: str) -> str:
        """Prefix a path with the pinned session. The result never has the token or the base path."""
        return path if self.pinned is None else f"/s/{quote(self.pinned, safe='')}{path}"

    async def _open_pinned(self) -> list[Session]:
        """Return the pinned session in a list, which is empty if there is no such open session."""
        assert self.pinned is not None
        name, session_id = self.pinned, self.pinned.lower()
        found = await self.manager.directory.find_in_project(self.principal, name=name, id=session_id)
        # A hidden name is not a URL's to use.
        return _without_runs([s for s in found if s.record.name == name or s.id == session_id])

    async def sessions_with(self, **aliases: str) -> list[Session]:
        """Return the open sessions in this scope that may have an `id`, `kernel`, `notebook` or `path`."""
        if self.pinned is not None:
            return await self._open_pinned()
        return _without_runs(await self.manager.directory.find_in_project(self.principal, **aliases))

    def path_locked(self, path: str) -> AbstractAsyncContextManager[None]:
        """Keep other nodes from giving a notebook this path. None can in a pinned session, which is here."""
        if self.pinned is not None:
            return nullcontext()
        return self.manager.directory.path_locked(self.principal, path)

    async def with_notebooks(self) -> AsyncIterator[SessionStatus]:
        """Yield the started sessions in this scope that may have a notebook. No hibernated one is loaded."""
        if self.pinned is not None:
            for session in await self._open_pinned():
                if session.has_started.is_set():
                    yield session.status()
            return
        async for status in self.manager.directory.open_in_project(self.principal, only_notebooks=True):
            # Two users' notebooks may have one path, and Jupyter would open either for the other.
            is_own = status.record.owner_id == self.principal.owner_id
            if is_own and status.has_started and not status.record.is_one_shot:
                yield status

    async def pinned_session(self) -> Session:
        """Return the pinned session, creating it if none has that name, as after it has expired."""
        if self.pinned is None:
            raise NotFound(
                "no_workspace", "Files belong to a session. Use /s/{session}/ as the server's URL."
            )
        for session in await self._open_pinned():
            await session.has_started.wait()
            if session.record.state != "closed":
                return session
        if self.principal.session_id or not self.principal.may("run"):
            raise NotFound("session_not_found", "There is no such session, and this token cannot make one.")
        try:
            request = SessionRequest(name=self.pinned)
        except ValidationError as error:
            why = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise NotFound(
                "session_not_found", f"There is no such session, nor can one be made: {why}."
            ) from None
        return (await self.manager.creator.create(self.principal, request))[0]

    async def kernelspecs(self) -> dict[str, Kernelspec]:
        """Return the kernelspecs by Jupyter's name, the default or pinned session's image first."""
        catalog, project_id = self.manager.catalog, self.principal.project_id
        if self.pinned is not None:
            found_pinned = await self._open_pinned()
            image = found_pinned[0].record.image if found_pinned else catalog.image(project_id, None)
            return {name: Kernelspec(image, name) for name in image.kernelspecs}
        found: dict[str, Kernelspec] = {}
        for image in (catalog.image(project_id, None), *catalog.images(project_id)):
            # A token that is bound to a session learns of no other image of its project.
            for name in () if image.project_id and self.principal.session_id else image.kernelspecs:
                found.setdefault(catalog.kernelspec_name(image.name, name), Kernelspec(image, name))
        return found

    async def _kernelspec(self, name: str) -> Kernelspec:
        available = await self.kernelspecs()
        for known, kernelspec in available.items():
            if known.lower() == name.lower():
                return kernelspec
        first = next(iter(available.values())).image
        with suppress(Invalid):
            return Kernelspec(first, find_kernelspec(first, name))
        raise Invalid(
            "unknown_language", f"There is no kernelspec {name!r}. There are: {', '.join(available)}."
        )

    async def describe_all(self) -> list[Json]:
        """Build Jupyter's model of each kernel in this scope."""
        if self.pinned is None:
            found = await self.manager.directory.kernels_in_project(self.principal)
        else:
            started = [session for session in await self._open_pinned() if session.has_started.is_set()]
            found = [ListedKernels.of(session.status()) for session in started]
        return [
            self.describe_listed(kernels, kernel_id) for kernels in found for kernel_id in kernels.kernelspecs
        ]

    async def kernel(self, kernel_id: str) -> KernelRef:
        """Find a kernel by its id, or raise `NotFound`. A session's first kernel has the session's id."""
        wanted = kernel_id.lower()
        for session in await self.sessions_with(id=wanted, kernel=wanted):
            if session.has_started.is_set() and wanted in session.record.kernels:
                return KernelRef(session, wanted)
        message = f"Kernel does not exist: {kernel_id[:64]}. It may have expired; start another."
        raise NotFound("kernel_not_found", message)

    async def kernel_here(self, kernel_id: str) -> KernelRef:
        """Find a kernel as `kernel` does. If another node has it, have it moved to this one."""
        try:
            return await self.kernel(kernel_id)
        except Elsewhere as elsewhere:
            await self.manager.directory.pull(elsewhere)
        return await self.kernel(kernel_id)

    async def start_kernel(
        self, name: str | None, env: dict[str, str], *, by_gateway: bool = False
    ) -> KernelRef:
        """Start a kernel in a new session or, if one is pinned, get its kernel of this kernelspec."""
        image, kernelspec = await self._kernelspec(name or "python3")
        if self.pinned is None:
            # KERNEL_WORKING_DIR names a folder on the client's machine.
            sandbox_env = {key: value for key, value in env.items() if key != "KERNEL_WORKING_DIR"}
            request = SandboxRequest(image=image.name, env=sandbox_env)
            session = await self.manager.creator.create_for_jupyter(self.principal, request, kernelspec)
            kernel_id = session.id
        else:
            session = await self.pinned_session()
            kernel_id = session.kernels.choose(None, kernelspec) if name else session.id
            await session.kernels.start(kernel_id)
        await session.kernels.record_jupyter_start(by_gateway=by_gateway)
        return KernelRef(session, kernel_id)

    def owns_session(self, kernel: KernelRef) -> bool:
        """Say whether shutting a kernel down destroys its session. If not, the client only detaches."""
        return (
            self.pinned is None
            and kernel.session.record.belongs_to_jupyter
            and kernel.id == kernel.session.id
        )

    async def shut_down(self, kernel: KernelRef) -> None:
        """Delete the kernel's session if the kernel owns it. Any other kernel keeps running."""
        if self.owns_session(kernel):
            await self.manager.delete(self.principal, kernel.session)

    def describe(self, kernel: KernelRef) -> Json:
        """Build Jupyter's model of a kernel."""
        session = kernel.session
        kernels = ListedKernels.of(session.status())
        return self.describe_listed(kernels, session.kernels.resolve(kernel.id))

    def describe_listed(self, kernels: ListedKernels, kernel_id: str) -> Json:
        """Build Jupyter's model of a listed session's kernel. One that is not loaded is idle."""
        name, status = kernels.kernelspecs[kernel_id], kernels.statuses.get(kernel_id, _IDLE)
        if self.pinned is None:
            name = self.manager.catalog.kernelspec_name(kernels.image_name, name)
        return {
            "id": kernel_id,
            "name": name,
            "last_activity": timestamp(kernels.last_activity),
            "execution_state": "busy" if status.is_busy else "idle",
            "connections": status.connections,
        }


def _without_runs(sessions: list[Session]) -> list[Session]:
    return [session for session in sessions if not session.record.is_one_shot]
