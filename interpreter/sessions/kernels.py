"""A session's kernels: choosing, starting, restarting and removing them."""

import asyncio
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from interpreter import models
from interpreter.common import limits
from interpreter.common.tasks import Background
from interpreter.errors import Conflict, Invalid, NotFound, TooMany, Unavailable
from interpreter.models.admin import Mask
from interpreter.policy.masks import mask
from interpreter.sandbox.contract import Image
from interpreter.sandbox.supervisor import Done, Refused
from interpreter.sessions import notes
from interpreter.sessions.facilities import Visit
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.job import Job, Scope, unfinished
from interpreter.sessions.jupyter.relay import Relays
from interpreter.sessions.messages import Message
from interpreter.sessions.record import Loss, notebook_audience
from interpreter.sessions.runner import Runner

_ALIASES = {"py": "python", "sh": "bash", "shell": "bash", "js": "javascript", "ts": "typescript"}


class _Variables(BaseModel):
    items: list[models.Variable] | None = Field(max_length=1000)


class Kernelspec(NamedTuple):
    image: Image
    name: str


def find_kernelspec(image: Image, language: str) -> str:
    wanted = _ALIASES.get(language.lower(), language.lower())
    by_name = [name for name in image.kernelspecs if name.lower() == wanted]
    by_language = [name for name, spec in image.kernelspecs.items() if spec.language.lower() == wanted]
    if wanted == "javascript" and not by_language:
        by_language = [name for name, spec in image.kernelspecs.items() if spec.language == "typescript"]
    if found := by_name or sorted(by_language, key=lambda name: name != "python3"):
        return found[0]
    offered = ", ".join(image.languages)
    raise Invalid(
        "unknown_language", f"The image {image.name!r} has no language {language!r}. It has: {offered}."
    )


class Kernels:
    def __init__(
        self,
        scope: Scope,
        jobs: Mapping[str, Job[Any]],
        runner: Runner,
        relays: Relays,
        visit: Visit,
        background: Background,
        masks: Callable[[], Collection[Mask]],
    ) -> None:
        self._record, self._log, self._settings = scope.record, scope.log, scope.settings
        self._jobs, self._runner, self._visit, self._background = jobs, runner, visit, background
        self._relays, self._masks = relays, masks

    def named(self, kernel_id: str | None) -> str:
        """None stands for the session's first kernel."""
        if kernel_id is not None and kernel_id not in self._record.kernels:
            message = f"The session has no kernel {kernel_id!r}. List its kernels, or leave kernel_id out."
            raise NotFound("kernel_not_found", message)
        return kernel_id or self._record.id

    def choose(self, kernel_id: str | None, language: str | None) -> str:
        """The kernel for a cell. A language's first kernel is added if need be, and starts with the cell."""
        name = find_kernelspec(self._record.image, language or "python")
        if kernel_id is None:
            return next(
                (known for known, spec in self._record.kernels.items() if spec == name), None
            ) or self._add(name)
        actual = self.language(self.named(kernel_id))
        if language and actual != self._record.image.kernelspecs[name].language:
            raise Invalid(
                "language_mismatch", f"That kernel runs {actual}, not {language}. Leave one of them out."
            )
        return kernel_id

    def language(self, kernel_id: str) -> str:
        return self._record.image.kernelspecs[self._record.kernels[kernel_id]].language

    def language_for(self, kernel_id: str | None, language: str | None) -> str:
        """That of the kernel that `choose` would give."""
        if kernel_id:
            return self.language(self.named(kernel_id))
        image = self._record.image
        return image.kernelspecs[find_kernelspec(image, language or "python")].language

    def require_built_in(self, kernel_id: str, in_order_to: str) -> None:
        if self._record.kernels[kernel_id] not in ("python3", "bash"):
            raise Invalid("not_supported", f"Only the python and bash kernels can {in_order_to}.")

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

    def executions(self, kernel_id: str) -> list[Execution]:
        """The one that is running, those that are queued, and last those that stand aside."""
        cells = (job for job in unfinished(self._jobs) if isinstance(job, Execution))
        own = (cell for cell in cells if cell.model.kernel_id == kernel_id)
        return sorted(own, key=lambda cell: (cell.model.started_at is None, cell.stands_aside))

    def require_room(self, kernel_id: str, code: str) -> None:
        waiting = [len(job.model.code) for job in self.executions(kernel_id)]
        if (
            len(waiting) >= limits.MAX_QUEUED_EXECUTIONS
            or sum(waiting, len(code)) > limits.MAX_QUEUED_CODE_CHARS
        ):
            message = (
                f"The kernel's queue is full: it takes {limits.MAX_QUEUED_EXECUTIONS} executions, with "
                f"{limits.MAX_QUEUED_CODE_CHARS:,} characters of code. Wait, or cancel some."
            )
            raise TooMany("queue_full", message, retry_after_s=1)

    def asking_for_input(self) -> Execution:
        running = (job for kernel_id in self._record.kernels for job in self.executions(kernel_id)[:1])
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
            busy=bool(self.executions(kernel_id)),
        )

    def list_all(self) -> list[models.Kernel]:
        return [self.view(kernel_id) for kernel_id in self._record.kernels]

    async def _call(self, name: str, arguments: Mapping[str, object], parts: Sequence[bytes] = ()) -> None:
        async with self._visit() as supervisor:
            try:
                await supervisor.call(
                    name, arguments, Done, parts=parts, extra_s=self._settings.start_timeout_s
                )
            except Refused as refusal:
                if refusal.code == "kernel_busy":
                    raise Conflict("kernel_busy", f"The kernel is busy. {refusal.message}") from None
                message = f"The kernel could not start. {refusal.message}"
                if refusal.code == "unusable_folder":
                    raise Invalid("invalid_path", message) from None
                raise Unavailable("kernel_start_failed", message) from None

    async def start(self, kernel_id: str) -> None:
        await self._call("start_kernel", self._record.kernel_arguments(kernel_id))

    async def forward(self, kernel_id: str, channel: str, message: Message) -> None:
        """For Jupyter messages that are no cells. What the kernel says to them comes through its relay."""
        while holds := self._runner.holds.get(kernel_id):
            await asyncio.wait(holds)
        arguments = self._record.kernel_arguments(self.named(kernel_id))
        await self._call("forward", {**arguments, "channel": channel}, message.encode())

    async def create(self, language: str, cwd: str | None = None) -> models.Kernel:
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
        """Stops the running cell of one kernel, or of all, and returns when they have ended."""
        self._record.require_open()
        kernels = self._record.kernels if kernel_id is None else [self.named(kernel_id)]
        running = [job for kernel in kernels for job in self.executions(kernel)[:1]]
        in_callbacks = [k for k in kernels if self._relays.of(k).is_busy and not self.executions(k)]
        for job in running:
            job.stop("interrupt")
        for arguments in list(map(self._record.kernel_arguments, in_callbacks)):
            await self._call("interrupt_kernel", arguments)
        for job in running:
            await job.settled(until_end=True)

    async def restart(self, kernel_id: str, *, by_jupyter: bool = False) -> None:
        """Cells that were waiting are cancelled: they were written for variables that are gone."""

        def tell_the_others() -> None:
            asker = notebook_audience(kernel_id) if by_jupyter else kernel_id
            for audience in self._record.audiences(kernel_id):
                self._record.take_untold(audience)
                # A session that Jupyter made may have no other client at all.
                if audience != asker and not (by_jupyter and self._record.belongs_to_jupyter):
                    self._record.remember(audience, Loss(note=notes.RESTARTED_BY_ANOTHER, state_lost=True))
            relay.announce_restart()

        relay = self._relays.of(kernel_id)
        await self._replace("restart_kernel", kernel_id, tell_the_others)
        self._log.append("session", kernel_id=kernel_id, state=self._record.state, change="kernel_restarted")
        await self._log.commit()

    async def remove(self, kernel_id: str) -> None:
        if kernel_id == self._record.id:
            raise Conflict(
                "first_kernel", "A session's first kernel ends with it. Restart it, or delete the session."
            )

        def forget() -> None:
            for audience in self._record.audiences(kernel_id):
                self._record.untold.pop(audience, None)
            self._relays.close(kernel_id)

        removal = self._replace("remove_kernel", kernel_id, forget)
        del self._record.kernels[kernel_id]
        self._record.kernel_folders.pop(kernel_id, None)
        ties = self._record.jupyter_sessions.items()
        self._record.jupyter_sessions = {key: tie for key, tie in ties if tie.kernel_id != kernel_id}
        self._log.save()
        await removal

    def _replace(self, call: str, kernel_id: str, then: Callable[[], None]) -> asyncio.Future[None]:
        self._record.require_open()
        arguments, doomed = self._record.kernel_arguments(kernel_id), self.executions(kernel_id)
        for job in reversed(doomed):
            job.stop("restart")

        async def replace() -> None:
            for job in doomed:
                await job.has_ended.wait()
            await self._call(call, arguments)
            then()

        task = self._background.spawn(replace())
        holds = self._runner.holds[kernel_id]
        holds.add(task)
        task.add_done_callback(holds.discard)
        return asyncio.shield(task)

    async def variables(self, kernel_id: str, *, wake: bool = True) -> list[models.Variable]:
        arguments = self._record.kernel_arguments(kernel_id)
        self.require_built_in(kernel_id, "list their variables")
        async with self._visit(wake=wake) as supervisor:
            try:
                found = await supervisor.call(
                    "variables", arguments, _Variables, extra_s=self._settings.start_timeout_s
                )
            except Refused as refusal:
                why = refusal.message
            else:
                if found.items is not None:
                    kinds = self._masks()
                    return [
                        item.model_copy(update={"preview": mask(item.preview, kinds)}) for item in found.items
                    ]
                why = "a cell is running"
        raise Conflict(
            "kernel_busy", f"The kernel cannot list its variables now: {why}. Wait, or interrupt it."
        )
