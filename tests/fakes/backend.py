"""The in-memory backend. It stands for the host too, so it outlives the servers that use it."""

import os
import secrets
import tempfile
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from interpreter.sandbox.contract import (
    CannotRestore,
    Capabilities,
    Image,
    KernelSpec,
    SandboxError,
    Software,
)
from interpreter.sandbox.origin import Origin
from tests.fakes.holds import BACKEND_POINTS, Holds
from tests.fakes.sandbox import FakeSandbox, SandboxHandle
from tests.fakes.state import State

_SPECS = Path(__file__).parents[2] / "kernels/specs"
IMAGE = Image(
    name="default",
    digest="f" * 64,
    kernelspecs={
        name: KernelSpec.model_validate_json((_SPECS / name / "kernel.json").read_text())
        for name in ("python3", "bash")
    },
)


class _ServerCrashed(SandboxError):
    pass


class FakeCheckpoint:
    """Its parts are real files, since the server maps them into memory."""

    def __init__(self, backend, origin):
        self._backend, self.origin, self.id = backend, origin, secrets.token_hex(6)
        self._folder = tempfile.TemporaryDirectory(prefix="fake-checkpoint-")
        self.is_kept = False

    def parts(self):
        return {path.name: path.stat().st_size for path in sorted(Path(self._folder.name).iterdir())}

    def read(self, part):
        return Path(self._folder.name, part).open("rb")

    def write(self, part):
        return Path(self._folder.name, part).open("xb")

    def keep_for_next_server(self):
        self.is_kept = True

    async def discard(self):
        await self._backend.removing("discard", None, self.drop)

    def drop(self):
        self._backend.checkpoints.pop(self.id, None)
        self._folder.cleanup()


class FakeBackend:
    def __init__(self, saves_memory=True):
        """Without `saves_memory` it neither saves nor freezes, as on Docker."""
        self.capabilities = Capabilities(
            host_caps=False,
            saves_memory=saves_memory,
            freezes=saves_memory,
            mounts_folders=True,
            resizes=saves_memory,
        )
        self.images = {IMAGE.name: IMAGE}
        self.library = None
        """A server gives it a real one, for the images that are imported. Nothing in those is run."""
        self.sandboxes, self.checkpoints = {}, {}
        self.memories, self._holds, self._handles = {}, Holds(), []
        self._is_cut_off = False

    # For tests

    def hold(self, point, *, after=False, when=lambda call: True):
        """Hold the next operation at this point: before it acts, or with `after`, before it answers.

        `hold("after start")` is short for `hold("start", after=True)`.
        """
        return self._holds.add(point.removeprefix("after "), after or point.startswith("after "), when)

    def fail(self, point, error, **options):
        """Make the next operation at this point raise the error."""
        hold = self.hold(point, **options)
        hold.fail(error)
        return hold

    def calls(self, point):
        """The arguments of each operation that has come to this point so far."""
        return [call for passed, call in self._holds.passed if passed == point]

    def release_all(self):
        while self._holds.all:
            self._holds.all.pop().release()

    @contextmanager
    def cut_off(self):
        """Let nothing that a server does reach its sandboxes or checkpoints, as if it had been killed."""
        self._is_cut_off = True
        while self._handles:
            self._handles.pop().pipe.cut()
        for sandbox in self.sandboxes.values():
            if sandbox.ends_with_server:
                sandbox.kill()
        for checkpoint in list(self.checkpoints.values()):
            if not checkpoint.is_kept:
                checkpoint.drop()
        for hold in self._holds.all:
            if hold.is_reached and hold.point in BACKEND_POINTS:
                hold.fail(_ServerCrashed())
        try:
            yield
        finally:
            self._is_cut_off = False

    # For its sandboxes and checkpoints

    @asynccontextmanager
    async def making(self, point, sandbox_id):
        """Yield a stack that undoes the work if it fails or is cancelled, but not if the server crashes."""
        if self._is_cut_off:
            raise _ServerCrashed
        with ExitStack() as undo:
            try:
                async with self._holds.around(point, {"sandbox": sandbox_id}):
                    yield undo
            except _ServerCrashed:
                undo.pop_all()
                raise
            undo.pop_all()

    async def removing(self, point, sandbox_id, remove):
        with suppress(_ServerCrashed):
            async with self.making(point, sandbox_id):
                remove()

    def drop(self, sandbox_id):
        if sandbox := self.sandboxes.pop(sandbox_id, None):
            sandbox.kill()

    def stage_memory(self, origin, memory):
        """The checkpoint holds only a key to the memory, which cannot be written as bytes."""
        key, checkpoint = os.urandom(16), self.stage(origin)
        self.memories[key] = memory
        with checkpoint.write("pages") as part:
            part.write(key)
        return checkpoint

    # The contract

    def find_image(self, name):
        return self.images.get(name) or (self.library and self.library.find(name))

    def has_image(self, image):
        is_imported = self.library and self.library.root(image.digest).exists()
        return is_imported or image.digest in {known.digest for known in self.images.values()}

    def image_names(self):
        return sorted([*self.images, *(self.library.qualified_names() if self.library else ())])

    def has_project_image(self, qualified_name):
        return bool(self.library) and self.library.has_project_name(qualified_name)

    def kernel_logos(self, image, kernelspec):
        return {}

    def packages(self, image):
        return {}

    def software(self, image):
        return Software({})

    def host_memory_bytes(self):
        return 64 << 30

    def origin(self, image, limits, has_mounts=False):
        digests = dict.fromkeys(("runsc", "image", "supervisor"), image.digest)
        return Origin(
            **digests, flags=[], spec={"shape": limits.sandbox_shape, "has_mounts": has_mounts}, cpu=""
        ).model_dump_json()

    async def start(self, sandbox_id, image, limits, mounts=None):
        async with self.making("start", sandbox_id) as undo:
            if not self.has_image(image):
                raise SandboxError("its image is gone")
            return self._create(sandbox_id, self.origin(image, limits, mounts is not None), State(), undo)

    async def restore(self, sandbox_id, checkpoint, limits, mounts=(), *, is_traced=False):
        async with self.making("restore", sandbox_id) as undo:
            if checkpoint.id not in self.checkpoints:
                raise SandboxError("its checkpoint was discarded")
            with checkpoint.read("pages") as part:
                if (memory := self.memories.get(part.read())) is None:
                    raise CannotRestore("it was saved on another host")
            return self._create(sandbox_id, checkpoint.origin, memory.restored(), undo)

    def _create(self, sandbox_id, origin, state, undo):
        self.sandboxes[sandbox_id] = FakeSandbox(sandbox_id, origin, state, self._holds)
        undo.callback(self.drop, sandbox_id)
        return self._connect(self.sandboxes[sandbox_id])

    def _connect(self, sandbox):
        self._handles.append(SandboxHandle(self, sandbox))
        return self._handles[-1]

    def stage(self, origin):
        if not self.capabilities.saves_memory:
            raise CannotRestore("this backend saves no memory")
        checkpoint = FakeCheckpoint(self, origin)
        self.checkpoints[checkpoint.id] = checkpoint
        return checkpoint

    def find_staged(self, checkpoint_id):
        return self.checkpoints.get(checkpoint_id)

    async def clear_staging(self, keep=()):
        for checkpoint in list(self.checkpoints.values()):
            if checkpoint.id in keep:
                checkpoint.keep_for_next_server()
            else:
                await checkpoint.discard()

    async def collect(self, origins, images):
        await self.removing("collect", None, lambda: None)

    async def keep_spare(self, image, limits):
        pass

    async def drop_spare(self):
        pass

    def pause_all_at(self, deadline):
        self.deadline = deadline

    async def resume_all(self):
        for sandbox in self.sandboxes.values():
            sandbox.set_frozen(False)

    def sandbox_ids(self):
        return list(self.sandboxes)

    async def adopt(self, sandbox_id):
        async with self.making("adopt", sandbox_id):
            if (sandbox := self.sandboxes.get(sandbox_id)) is None or not sandbox.is_alive:
                raise SandboxError("it is no longer running")
            sandbox.set_frozen(False)
            return self._connect(sandbox)

    async def remove(self, sandbox_id):
        await self.removing("remove", sandbox_id, lambda: self.drop(sandbox_id))
