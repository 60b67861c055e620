"""A session's kernels: choosing, starting, restarting and removing them."""

import asyncio
import uuid
from collections.abc import Callable, Mapping, Sequence

from pydantic import BaseModel, Field

from interpreter import models
from interpreter.common import limits
from interpreter.errors import Conflict, Invalid, NotFound, Unavailable
from interpreter.policy.masks import mask
from interpreter.policy.projects import Projects
from interpreter.sandbox.supervisor import EmptyReply, Refused
from interpreter.sessions import notes
from interpreter.sessions.control.sandbox_access import Effect, SandboxAccess
from interpreter.sessions.execution.kernel_queues import KernelQueues
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.messages import Message
from interpreter.sessions.request_checks import find_kernelspec
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.notices import LossNotice, notebook_audience
from interpreter.sessions.state.record import JupyterSession

# What a notebook asks a kernel while its user only reads or types.
_QUESTIONS = [
    f"{kind}_request"
    for kind in ("kernel_info", "comm_info", "history", "is_complete", "complete", "inspect")
]


class _Variables(BaseModel):
    items: list[models.Variable] | None = Field(max_length=1000)


class Kernels:
    """The kernels of one session. A kernel is in the record first, and gets its process when needed."""

    def __init__(
        self,
        context: SessionContext,
        jobs: ActiveJobs,
        queues: KernelQueues,
        access: SandboxAccess,
        projects: Projects,
    ) -> None:
        self._record, self._log = context.record, context.log
        self._settings, self._background = context.settings, context.background
        self._jobs, self._relays, self._queues = jobs, jobs.relays, queues
        self._access, self._projects = access, projects

    def resolve(self, kernel_id: str | None) -> str:
        """Check that the session has a kernel, and return its id. None stands for the first kernel."""
        if kernel_id is not None and kernel_id not in self._record.kernels:
            message = f"The session has no kernel {kernel_id!r}. List its kernels, or leave kernel_id out."
            raise NotFound("kernel_not_found", message)
        return kernel_id or self._record.id

    def choose(self, kernel_id: str | None, language: str | None) -> str:
        """Return the id of a cell's kernel. A language's first is added if need be, but not started."""
        name = find_kernelspec(self._record.image, language or "python")
        if kernel_id is None:
            return next(
                (known for known, spec in self._record.kernels.items() if spec == name), None
            ) or self._add(name)
        actual = self.language(self.resolve(kernel_id))
        if language and actual != self._record.image.kernelspecs[name].language:
            raise Invalid(
                "language_mismatch", f"That kernel runs {actual}, not {language}. Leave one of them out."
            )
        return kernel_id

    def language(self, kernel_id: str) -> str:
        return self._record.image.kernelspecs[self._record.kernels[kernel_id]].language

    def language_for(self, kernel_id: str | None, language: str | None) -> str:
        """Return the language of the kernel that `choose` would give, without adding one."""
        if kernel_id:
            return self.language(self.resolve(kernel_id))
        image = self._record.image
        return image.kernelspecs[find_kernelspec(image, language or "python")].language

    def require_built_in(self, kernel_id: str, in_order_to: str) -> None:
        if self._record.kernels[kernel_id] not in ("python3", "bash"):
            raise Invalid("not_supported", f"Only the python and bash kernels can {in_order_to}.")

    def require_python(self, kernel_id: str, in_order_to: str) -> None:
        if self._record.kernels[kernel_id] != "python3":
            raise Invalid("not_supported", f"Only the python kernel can {in_order_to}.")

    def _add(self, name: str) -> str:
        if len(self._record.kernels) >= limits.MAX_KERNELS:
            raise Conflict(
                "too_many_kernels", f"A session may have {limits.MAX_KERNELS} kernels. Delete one first."
            )
        self._record.require_open()
        kernel_id = str(uuid.uuid4())
        self._record.kernels[kernel_id] = name
        self._log.save()
        return kernel_id

    def asking_for_input(self) -> Execution:
        """Return the one cell that waits for input. Raise if there is none, or more than one."""
        running = (job for kernel_id in self._record.kernels for job in self._jobs.in_kernel(kernel_id)[:1])
        asking = [job for job in running if job.model.status == "waiting_for_input"]
        if len(asking) != 1:
            message = (
                f"{len(asking)} executions are waiting for input. With more than one, give an execution_id."
            )
            raise Conflict("not_waiting_for_input", message)
        return asking[0]

    def view(self, kernel_id: str) -> models.Kernel:
        return models.Kernel(
            id=kernel_id,
            name=self._record.kernels[kernel_id],
            language=self.language(kernel_id),
            cwd=self._record.kernel_folders.get(kernel_id),
            busy=bool(self._jobs.in_kernel(kernel_id)),
        )

    def list_all(self) -> list[models.Kernel]:
        return [self.view(kernel_id) for kernel_id in self._record.kernels]

    async def _call(
        self,
        name: str,
        arguments: Mapping[str, object],
        parts: Sequence[bytes] = (),
        *,
        changes: Effect = "nothing",
    ) -> None:
        async with self._access.borrow(changes=changes) as supervisor:
            try:
                await supervisor.call(
                    name, arguments, EmptyReply, parts=parts, extra_s=self._settings.start_timeout_s
                )
            except Refused as refusal:
                if refusal.code == "kernel_busy":
                    raise Conflict("kernel_busy", f"The kernel is busy. {refusal.message}") from None
                message = f"The kernel could not start. {refusal.message}"
                if refusal.code == "unusable_folder":
                    raise Invalid("invalid_path", message) from None
                raise Unavailable("kernel_start_failed", message) from None

    async def start(self, kernel_id: str) -> None:
        """Start a kernel's process, unless it is running."""
        await self._call("start_kernel", self._record.kernel_arguments(kernel_id))

    async def forward(self, kernel_id: str, channel: str, message: Message) -> None:
        """Send a kernel a Jupyter message that is not a cell. Its answer comes through the relay."""
        await self._queues.wait_for_restarts(kernel_id)
        arguments = self._record.kernel_arguments(self.resolve(kernel_id))
        changes: Effect = "nothing" if message.type in _QUESTIONS else "memory"
        await self._call("forward", {**arguments, "channel": channel}, message.encode(), changes=changes)

    async def create(self, language: str, cwd: str | None = None) -> models.Kernel:
        """Add a kernel and start it. If it cannot start, it is removed again."""
        kernel_id = self._add(find_kernelspec(self._record.image, language))
        if cwd:
            self._record.kernel_folders[kernel_id] = cwd
        view = self.view(kernel_id)
        try:
            await self._log.commit()
            await self.start(kernel_id)
        except BaseException:
            if kernel_id in self._record.kernels:
                self._background.spawn(self.remove(kernel_id))
            raise
        return view

    async def interrupt(self, kernel_id: str | None) -> None:
        """Stop the running cell of one kernel, or of all, and wait until they have ended."""
        self._record.require_open()
        kernels = self._record.kernels if kernel_id is None else [self.resolve(kernel_id)]
        running = [job for kernel in kernels for job in self._jobs.in_kernel(kernel)[:1]]
        in_callbacks = [k for k in kernels if self._relays.of(k).is_busy and not self._jobs.in_kernel(k)]
        for job in running:
            job.stop("interrupt")
        for arguments in list(map(self._record.kernel_arguments, in_callbacks)):
            await self._call("interrupt_kernel", arguments)
        for job in running:
            await job.wait_for_result(until_end=True)

    async def restart(self, kernel_id: str, *, by_jupyter: bool = False) -> None:
        """Restart a kernel, and cancel its queued cells: they were written for variables that are gone."""

        def tell_the_others() -> None:
            asker = notebook_audience(kernel_id) if by_jupyter else kernel_id
            for audience in self._record.audiences(kernel_id):
                self._record.pending_notices.drop_outdated(audience)
                # A session that Jupyter made may have no other client at all.
                if audience != asker and not (by_jupyter and self._record.belongs_to_jupyter):
                    notice = LossNotice(note=notes.RESTARTED_BY_ANOTHER, state_lost=True)
                    self._record.pending_notices.add(audience, notice)
            relay.announce_restart()

        self._log.require_writable()
        relay = self._relays.of(kernel_id)
        await self._wait_for(self._end_process("restart_kernel", kernel_id, tell_the_others), kernel_id)
        self._log.append_change("kernel_restarted", kernel_id=kernel_id)
        await self._log.commit()

    async def remove(self, kernel_id: str) -> None:
        """Stop a kernel's cells, and delete it."""
        if kernel_id == self._record.id:
            raise Conflict(
                "first_kernel", "A session's first kernel ends with it. Restart it, or delete the session."
            )

        def forget() -> None:
            for audience in self._record.audiences(kernel_id):
                self._record.pending_notices.remove_audience(audience)
            self._relays.close(kernel_id)

        removal = self._end_process("remove_kernel", kernel_id, forget)
        del self._record.kernels[kernel_id]
        self._record.kernel_folders.pop(kernel_id, None)
        self._record.background_output.pop(kernel_id, None)
        documents = self._record.jupyter_sessions.items()
        self._record.jupyter_sessions = {key: doc for key, doc in documents if doc.kernel_id != kernel_id}
        self._log.save()
        await self._wait_for(removal, kernel_id)

    def _end_process(self, call: str, kernel_id: str, then: Callable[[], None]) -> asyncio.Task[None]:
        """Stop a kernel's cells. Then, in the background, make the call that restarts or removes it."""
        self._record.require_open()
        arguments, cells = self._record.kernel_arguments(kernel_id), self._jobs.in_kernel(kernel_id)
        for job in reversed(cells):
            job.stop("restart")

        async def finish() -> None:
            for job in cells:
                await job.has_ended.wait()
            await self._call(call, arguments, changes="memory")
            then()

        task = self._background.spawn(finish())
        self._queues.pause_for(kernel_id, task)
        return task

    async def _wait_for(self, task: asyncio.Task[None], kernel_id: str) -> None:
        """Wait for a restart or a removal. While the log fails, a cell may be unable to end, so raise."""
        while not task.done():
            if self._jobs.in_kernel(kernel_id):
                self._log.require_writable()
            written = asyncio.ensure_future(self._log.next_write.wait())
            try:
                await asyncio.wait([task, written], return_when=asyncio.FIRST_COMPLETED)
            finally:
                written.cancel()
        task.result()

    async def save_jupyter_session(self, document_id: str, document: JupyterSession) -> None:
        """Bind a notebook's path to one of the kernels, or change that binding."""
        documents = self._record.jupyter_sessions
        if document_id not in documents and len(documents) >= limits.MAX_JUPYTER_SESSIONS:
            message = f"{limits.MAX_JUPYTER_SESSIONS} documents share this session already. Shut some down."
            raise Conflict("too_many_documents", message)
        documents[document_id] = document
        self._log.save()
        await self._log.commit()

    def remove_jupyter_session(self, document_id: str) -> None:
        self._record.jupyter_sessions.pop(document_id, None)
        self._log.save()

    async def record_jupyter_start(self, *, by_gateway: bool) -> None:
        """Store a kernel that Jupyter has started, and remember whether Jupyter's gateway client did."""
        self._record.has_gateway_client |= by_gateway
        self._log.save()
        await self._log.commit()

    async def variables(self, kernel_id: str, *, wake: bool = True) -> list[models.Variable]:
        """List a kernel's variables, with their previews masked as the project's policy asks."""
        arguments = self._record.kernel_arguments(kernel_id)
        self.require_built_in(kernel_id, "list their variables")
        async with self._access.borrow(wake=wake) as supervisor:
            try:
                found = await supervisor.call(
                    "variables", arguments, _Variables, extra_s=self._settings.start_timeout_s
                )
            except Refused as refusal:
                why = refusal.message
            else:
                if found.items is not None:
                    kinds = self._projects.get(self._record.project_id).policy.mask
                    return [
                        item.model_copy(update={"preview": mask(item.preview, kinds)}) for item in found.items
                    ]
                why = "a cell is running"
        raise Conflict(
            "kernel_busy", f"The kernel cannot list its variables now: {why}. Wait, or interrupt it."
        )
