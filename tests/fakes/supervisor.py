"""A fake supervisor. It answers the host's calls over the real link, as docs/reference/link.md has them."""

import asyncio
import copy
import errno
import json
import logging
import posixpath
from contextlib import suppress

from interpreter.kernels.link.channels import ChannelClosed
from interpreter.kernels.link.endpoints import SandboxEndpoint
from tests.fakes.files import absolute
from tests.fakes.holds import Refusal
from tests.fakes.jobs import Cell, Command
from tests.fakes.state import Kernel

logger = logging.getLogger(__name__)
_ARCHIVE_PART = 256 * 1024


class FakeSupervisor:
    """`call_<name>` answers the call `<name>`. It returns the result, or None if it has sent its own."""

    def __init__(self, sandbox_id, state, pipe, holds):
        self._sandbox_id, self._state, self._holds = sandbox_id, state, holds
        self._tasks, self._launches = set(), {}
        self._changed, self.is_running = asyncio.Event(), asyncio.Event()
        self.is_running.set()
        self._link = SandboxEndpoint(pipe, self._on_open)
        # Those of a checkpoint go on where they were.
        for job in state.jobs.values():
            self._spawn(self._run(job))

    def close(self):
        self._link.close()
        for task in self._tasks:
            task.cancel()

    def notify(self):
        """Wake the jobs and the journal's stream. Call it after any change of the state."""
        self._changed.set()
        self._changed = asyncio.Event()

    def _spawn(self, work):
        def on_done(task):
            self._tasks.discard(task)
            if not task.cancelled() and not isinstance(error := task.exception(), Refusal | None):
                logger.error("the fake supervisor failed", exc_info=error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(on_done)
        return task

    async def _change(self, within_s=None):
        changed = self._changed
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                await changed.wait()
        await self.is_running.wait()

    def _at(self, point, **call):
        return self._holds.around(point, {**call, "sandbox": self._sandbox_id})

    def _on_open(self, channel, purpose):
        channel.on_close = self._spawn(self._serve(channel, purpose.decode())).cancel

    async def _serve(self, channel, name):
        with channel, suppress(ChannelClosed):
            head, parts = await channel.read_record()
            call, handler = json.loads(head), getattr(self, f"call_{name}", None)
            try:
                if handler is None or (self._state.session is None and name != "bind"):
                    raise Refusal("unknown_call", f"no call {name!r} in this state")
                async with self._at(name, **call):
                    await self.is_running.wait()
                    self._state.env.update(call.get("granted_env") or {})
                    result = await handler(call, parts, channel)
                    self.notify()
                if result is not None:
                    channel.send_record({"result": result})
            except Refusal as refusal:
                channel.send_record({"error": {"code": refusal.code, "message": str(refusal)}})
            except OSError as error:
                channel.send_record(
                    {"error": {"code": errno.errorcode[error.errno], "message": error.strerror}}
                )
            channel.end()

    # Identity and the journal

    async def call_bind(self, call, *_):
        state = self._state
        if state.session is None:
            state.session = call["session"]
            state.env.update(call["env"])
            state.budget = {"memory_mb": call["memory_mb"], "cpus": call["cpus"]}
        position = len(state.journal) if call["position"] is None else call["position"]
        if call["session"] != state.session or not state.acknowledged <= position <= len(state.journal):
            raise Refusal("not_resumable", "it belongs to another session, or its journal has moved on")
        state.grace_s = call["grace_s"]
        return {"journal_end": len(state.journal), "budget": state.budget, "has_functions": True}

    async def call_resize(self, call, *_):
        self._state.budget = {"memory_mb": call["memory_mb"], "cpus": call["cpus"]}
        return {}

    async def call_rebind(self, call, *_):
        state = self._state
        state.session = call["session"]
        state.env.update(call["env"])
        for kernel in state.kernels.values():
            kernel.id = call["kernels"].get(kernel.id, kernel.id)
        state.kernels = {kernel.id: kernel for kernel in state.kernels.values()}
        return {"journal_end": len(state.journal)}

    async def call_journal(self, call, _, channel):
        async def stream(position):
            with suppress(ChannelClosed):
                while True:
                    if data := bytes(self._state.journal[position:]):
                        position += len(data)
                        await channel.write(data)
                    else:
                        await self._change()

        streaming = self._spawn(stream(call["position"]))
        try:
            while True:
                self._state.acknowledged = max(self._state.acknowledged, call["position"])
                call = json.loads((await channel.read_record())[0])
        finally:
            streaming.cancel()

    async def call_is_quiet(self, *_):
        return {"is_quiet": not self._state.jobs, "journal_end": len(self._state.journal)}

    async def call_note_baseline(self, *_):
        self._baseline = copy.deepcopy(self._state.files)
        return {}

    async def call_reset(self, *_):
        self._state.files = copy.deepcopy(self._baseline)
        for kernel in self._state.kernels.values():
            kernel.variables.clear()
        return {}

    async def call_before_save(self, *_):
        return {}

    async def call_accept(self, *_):
        """Fake code never connects to the proxy."""
        await asyncio.Event().wait()

    async def call_listen(self, *_):
        return {"taken": []}

    async def call_connect(self, *_):
        raise Refusal("port_closed", "nothing accepts connections there")

    # Kernels

    def _kernel(self, call):
        return self._state.kernels.setdefault(
            call["kernel"], Kernel(call["kernel"], call["spec"]["language"])
        )

    async def _ready(self, kernel):
        async def launch():
            try:
                async with self._at("kernel_launch", kernel=kernel.id):
                    pass
                kernel.is_alive = True
            finally:
                del self._launches[id(kernel)]

        while not kernel.is_alive:
            if self._state.kernels.get(kernel.id) is not kernel:
                raise Refusal("kernel_start_failed", "It was removed.")
            if id(kernel) not in self._launches:
                self._launches[id(kernel)] = self._spawn(launch())
            await asyncio.shield(self._launches[id(kernel)])
        return kernel

    async def _end_kernel(self, kernel):
        if launch := self._launches.get(id(kernel)):
            await asyncio.wait([launch])
        self._state.end_kernel(kernel, was_asked=True)
        self.notify()

    async def call_start_kernel(self, call, *_):
        await self._ready(self._kernel(call))
        return {}

    call_warm_up = call_start_kernel

    async def call_restart_kernel(self, call, *_):
        await self._end_kernel(self._kernel(call))
        return await self.call_start_kernel(call)

    async def call_remove_kernel(self, call, *_):
        if kernel := self._state.kernels.pop(call["kernel"], None):
            await self._end_kernel(kernel)
        return {}

    async def call_interrupt_kernel(self, *_):
        return {}

    async def call_variables(self, call, *_):
        variables = (await self._ready(self._kernel(call))).variables.items()
        return {"items": [{"name": k, "type": type(v).__name__, "preview": repr(v)} for k, v in variables]}

    async def call_forward(self, call, message, _):
        """Every request gets a bare `ok`."""
        kernel, kind = await self._ready(self._kernel(call)), json.loads(message[0])["msg_type"]
        self._state.publish(kernel, message[0], "status", {"execution_state": "busy"})
        if kind.endswith("_request"):
            reply = kind.replace("_request", "_reply")
            self._state.publish(kernel, message[0], reply, {"status": "ok"}, call["channel"])
        self._state.publish(kernel, message[0], "status", {"execution_state": "idle"})
        return {}

    # Jobs

    async def call_execute(self, call, request, _):
        return self._begin(Cell(self._state, call, self._kernel(call), request))

    async def call_run_command(self, call, parts, _):
        return self._begin(Command(self._state, call, parts[0]))

    def _begin(self, job):
        if job.id not in self._state.jobs and job.id not in self._state.ended_jobs:
            self._state.jobs[job.id] = job
            self._spawn(self._run(job))
        return {}

    async def _run(self, job):
        if job.started_at is None:
            async with self._at("job_start", job=job.id):
                if isinstance(job, Cell):
                    await self._await_kernel(job)
            await self.is_running.wait()
        while job.outcome is None:
            written = len(self._state.journal)
            job.step()
            if len(self._state.journal) > written:
                self.notify()
            if job.outcome is None:
                await self._change(job.next_step_at - self._state.now())
        async with self._at("job_end", job=job.id):
            await self.is_running.wait()
            job.report()
            self.notify()

    async def _await_kernel(self, cell):
        """A stop ends the wait, and leaves the kernel to go on starting."""
        starting = self._spawn(self._ready(cell.kernel))
        starting.add_done_callback(lambda _: self.notify())
        while not (starting.done() or cell.stop_reason):
            await self._change()
        if starting.done() and (refusal := starting.exception()):
            cell.finish(start_error=str(refusal))

    def _running(self, call, kind):
        if not isinstance(job := self._state.jobs.get(call["job"]), kind):
            raise Refusal("already_finished", "it has finished")
        return job

    async def call_stop(self, call, *_):
        if job := self._state.jobs.get(call["job"]):
            job.stop(call["reason"])
            self.notify()
        while call["job"] in self._state.jobs:
            await self._change()
        return {}

    async def call_answer(self, call, *_):
        self._running(call, Cell).answer(call["value"])
        return {}

    async def call_answer_function(self, call, parts, _):
        self._running(call, Cell).reply_to_call(call["number"], parts[0])
        return {}

    async def call_feed(self, call, parts, _):
        self._running(call, Command).feed(parts[0], call["close"])
        return {}

    async def call_signal(self, call, *_):
        self._running(call, Command).signal(call["signal"])
        return {}

    # Files

    async def _receive(self, channel):
        channel.send_record({"result": {}})
        received = bytearray()
        while data := await channel.read():
            received += data
        return bytes(received)

    async def call_read_file(self, call, _, channel):
        data = self._state.files.read(call["path"])
        channel.send_record({"result": self._state.files.describe(call["path"])})
        await channel.write(data)

    async def call_write_file(self, call, _, channel):
        files = self._state.files
        files.make_folder(posixpath.dirname(absolute(call["path"])))
        files.write(call["path"], await self._receive(channel))
        return files.describe(call["path"])

    async def call_append_file(self, call, parts, _):
        self._state.files.append(call["path"], parts[0])
        return {}

    async def call_stat_file(self, call, *_):
        return self._state.files.describe(call["path"])

    async def call_make_folder(self, call, *_):
        self._state.files.make_folder(call["path"])
        return {}

    async def call_move_file(self, call, *_):
        self._state.files.move(call["path"], call["to"], call["replace"])
        return {}

    async def call_delete_file(self, call, *_):
        self._state.files.delete(call["path"])
        return {}

    async def call_list_files(self, call, *_):
        files, limit = self._state.files, call["limit"]
        names = [name for name in files.names(call["path"]) if name.encode().hex() > call["after"]]
        return {
            "items": [files.describe(posixpath.join(call["path"], name)) for name in names[:limit]],
            "next": names[limit - 1].encode().hex() if len(names) > limit else None,
        }

    async def call_pack(self, call, _, channel):
        archive, kind = self._state.files.pack(call["label"], call["since"], call["min_kept_bytes"])
        for start in range(0, len(archive), _ARCHIVE_PART):
            result = {"is_last": start + _ARCHIVE_PART >= len(archive), "left_out": 0, **kind}
            channel.send_record({"result": result}, [archive[start : start + _ARCHIVE_PART]])
            await channel.flush()

    async def call_unpack(self, call, _, channel):
        self._state.files.unpack(await self._receive(channel), call["label"])
        return {}
