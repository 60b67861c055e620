"""A cluster of in-memory servers, in the test's own process. Its PostgreSQL and S3 server are real."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack, ExitStack
from unittest import mock

from interpreter.cluster import node as node_module
from interpreter.cluster.lease import Lease
from tests.fakes.server import ErrorLog, MemoryServer
from tests.support.client import connect, eventually
from tests.support.cluster import Links, Shared


class _RealTime:
    """PostgreSQL's clock cannot be moved, so neither is the nodes'."""

    async def advance(self, seconds):
        pass


class MemoryNode(MemoryServer):
    def __init__(self, cluster, name, links, **settings):
        own = cluster.settings(links) | {"node_name": name} | settings
        super().__init__(cluster.folder / name, _RealTime(), **own)
        self.cluster, self.name, self.links = cluster, name, links
        self.backend.memories = cluster.memories

    async def start(self, **settings):
        def new_lease(*arguments):
            self._lease = Lease(*arguments)
            return self._lease

        with (
            mock.patch.dict(os.environ, self.cluster.store_environment(self.links)),
            mock.patch.object(node_module, "Lease", new_lease),
        ):
            await super().start(**settings)

    async def lose_lease(self):
        """Cut the node off from the stores, and end its lease at once: for it, and then for the others."""
        self.links.database.refuse()
        self.links.objects.refuse()
        await self.notices_outage()
        self._lease._held_until = self._lease._renewed_at = -1e9
        self._lease._announce()
        self.cluster.expire_lease(self.name)
        for other in self.cluster.nodes:
            if other is not self and other.is_running and other._lease.is_held:
                await other.api.request("GET", "/v1/nodes")

    async def notices_outage(self):
        async def is_down():
            return b'store_up{store="database"} 0' in (await self.api.request("GET", "/metrics")).body

        await eventually(is_down)

    async def come_back(self):
        self.links.mend()

        async def is_back():
            is_up = (await self.api.request("GET", "/v1/nodes")).status == 200
            return is_up and self._lease.is_held

        await eventually(is_back)


class MemoryCluster(Shared):
    """As a context, it fails the test if an error was logged or a sandbox is left over."""

    def __init__(self, stores, folder):
        super().__init__(stores, folder)
        self.nodes, self.memories, self.log = [], {}, ErrorLog()
        self._proxies, self._clients = ExitStack(), AsyncExitStack()

    async def add(self, name, **settings):
        node = MemoryNode(self, name, Links(self.stores, self._proxies), **settings)
        await node.start()
        node.api = await self._clients.enter_async_context(connect(node))
        self.nodes.append(node)
        for other in self.nodes:
            if other.is_running:
                await other.api.request("GET", "/v1/nodes")
        return node

    async def __aenter__(self):
        logging.getLogger().addHandler(self.log)
        return self

    async def __aexit__(self, *_):
        running = [node for node in self.nodes if node.is_running]
        try:
            for node in running:
                node.backend.release_all()
                await node.come_back()
            await asyncio.gather(*(node.stop() for node in running))
        finally:
            logging.getLogger().removeHandler(self.log)
            await self._clients.aclose()
            self._proxies.close()
        assert self.log.lines == [], "\n".join(self.log.lines)
        assert [node.backend.sandboxes for node in running] == [{}] * len(running)
