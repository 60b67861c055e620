"""The real server on the in-memory backend, inside the test's own process and event loop."""

import asyncio
import logging
import shutil
from contextlib import AsyncExitStack

from interpreter.sandbox.images import own_python
from interpreter.sandbox.images.library import ImageLibrary
from interpreter.server.main import running_server
from interpreter.settings import Settings
from tests.fakes.backend import FakeBackend
from tests.support.client import connect
from tests.support.events import assert_fits_its_model
from tests.support.server import TOKEN, DataFolder

# With no pool or template, the next operation that a hold catches is the test's own.
_DEFAULTS = {"pool_size": 0, "use_templates": False}
_LAST_TIMERS_S = 0.2
_COLLECTED_WITHIN_S = 70


class ErrorLog(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.lines = []

    def emit(self, record):
        self.lines.append(self.format(record))


class _OwnSettings(Settings):
    @classmethod
    def settings_customise_sources(cls, settings_cls, init_settings, **_):
        """The environment's settings are for the developer's own server."""
        return (init_settings,)


class MemoryServer(DataFolder):
    """As a context, it fails the test if an error was logged, or a sandbox or checkpoint is left over."""

    def __init__(self, folder, clock, saves_memory=True, **settings):
        self.data_dir, self._clock = folder / "data", clock
        self.backend, self.overrides = FakeBackend(saves_memory), _DEFAULTS | settings
        self.url, self.port = None, 0
        self._running, self._log = None, ErrorLog()

    async def start(self, **settings):
        """A later start has the same port, data and backend, and any new settings."""
        self.overrides |= settings
        self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.settings = _OwnSettings(data_dir=self.data_dir, port=self.port, **self.overrides)
        self.backend.library = ImageLibrary(self.settings.assets / "images")
        # Nothing runs in a project's image here, so an empty folder stands in for Cellblock's own Python.
        (own_python.folder_of(self.settings.assets / "python") / "bin").mkdir(parents=True, exist_ok=True)
        running = AsyncExitStack()
        self.url = await running.enter_async_context(running_server(self.settings, self.backend, TOKEN))
        self._running, self.port = running, int(self.url.split("/")[2].rpartition(":")[2])

    async def stop(self):
        """Shut down cleanly, which hibernates the sessions."""
        running, self._running = self._running, None
        stopping = asyncio.create_task(running.aclose())
        # It gives its last replies a moment, which no test need wait out.
        await self._clock.advance(_LAST_TIMERS_S)
        await stopping

    @property
    def is_running(self):
        return self._running is not None

    async def restart(self, **settings):
        await self.stop()
        await self.start(**settings)

    async def crash(self):
        """Leave the data and the sandboxes as kill -9 would now. Requests under way get an error."""
        await self._clock.settle()
        at_crash, errors = self.data_dir.with_name("data-at-crash"), self._log.lines.copy()
        shutil.copytree(self.data_dir, at_crash)
        with self.backend.cut_off():
            await self.stop()
            # Its last timers would otherwise fire under the next server.
            await self._clock.advance(_LAST_TIMERS_S)
        shutil.rmtree(self.data_dir)
        at_crash.rename(self.data_dir)
        self._log.lines = errors

    def sandbox_of(self, session_id):
        return self.backend.sandboxes[self.record(session_id)["sandbox_id"]]

    def sandboxes(self):
        return list(self.backend.sandboxes.values())

    def leftovers(self):
        """Blobs and checkpoints, but for templates and the last saves of awake sessions."""
        templates = self.blobs("template")
        kept = templates + self.last_saves()
        blobs = [path for path in (self.data_dir / "saved").iterdir() if path not in kept]
        return blobs + list(self.backend.checkpoints)[len(templates) :]

    async def assert_tidy(self, sandboxes=0):
        """Give the collector its time, and check that only so many sandboxes are left, and no garbage."""
        await self._clock.advance(_COLLECTED_WITHIN_S)
        assert (self.leftovers(), len(self.sandboxes())) == ([], sandboxes)

    def errors(self):
        return self._log.lines

    def expect_error(self, words):
        """Check that an error with these words was logged, and forget those that have them."""
        assert any(words in line for line in self._log.lines), self._log.lines
        self._log.lines = [line for line in self._log.lines if words not in line]

    async def __aenter__(self):
        await self.start()
        logging.getLogger().addHandler(self._log)
        return self

    async def __aexit__(self, *_):
        try:
            self.backend.release_all()
            if self._running is None:
                await self.start()
            events = self.query("SELECT document FROM events")
            async with connect(self) as api:
                while left := (await api.request("GET", "/v1/sessions")).expect(200)["items"]:
                    for session in left:
                        (await api.request("DELETE", f"/v1/sessions/{session['id']}")).expect(204)
            await self.stop()
        finally:
            logging.getLogger().removeHandler(self._log)
        assert self.errors() == [], "\n".join(self.errors())
        assert self.backend.sandboxes == self.backend.checkpoints == {}
        for (document,) in events:
            assert_fits_its_model(document)
