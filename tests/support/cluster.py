"""A cluster of real servers on loopback, for tests and benchmarks."""

import asyncio
import os
import secrets
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

from interpreter.cluster.assets import Asset
from interpreter.cluster.stores import open_stores
from interpreter.settings import Settings
from tests.support.server import ASSETS, COMMAND, Server, environment
from tests.support.tcp_proxy import TcpProxy


class Links:
    """One node's ways to the two stores, each of which a test can cut."""

    def __init__(self, stores, stack):
        self.database = stack.enter_context(TcpProxy(stores.database_port))
        self.objects = stack.enter_context(TcpProxy(stores.store_port))

    def cut(self):
        self.database.cut()
        self.objects.cut()

    def mend(self):
        self.database.mend()
        self.objects.mend()


class Shared:
    """What all nodes of a new cluster have alike: a database, a bucket and a key."""

    def __init__(self, stores, folder):
        self.stores, self.name, self.folder = stores, stores.create(), folder
        (keys := folder / "keys").mkdir(parents=True)
        (keys / "1.key").write_text(secrets.token_hex(32))
        self.keys_dir = keys

    def settings(self, links=None):
        url = self.stores.database_url(self.name, links and links.database.port)
        return {
            "cluster_database_url": url,
            "object_store_url": f"s3://{self.name}",
            "keys_dir": self.keys_dir,
        }

    def store_environment(self, links=None):
        return self.stores.store_environment(links and links.objects.port)

    def sql(self, statement):
        return self.stores.sql(self.name, statement)

    def objects(self, kind):
        """The keys of the objects of a kind, as the store itself has them."""
        folder = self.stores.folder / "s3" / self.name
        return sorted(str(path.parent.relative_to(folder)) for path in folder.glob(f"*/{kind}-*/xl.meta"))

    def command(self, *arguments, **settings):
        """Run `cellblock` with the cluster's settings."""
        env = (
            environment(**self.settings() | {"data_dir": self.folder / "command"} | settings)
            | self.store_environment()
        )
        return subprocess.run([*COMMAND, *map(str, arguments)], env=env, capture_output=True, text=True)

    def expire_lease(self, name):
        """Spare the test the wait for the lease of a node that runs no more."""
        self.sql(f"UPDATE nodes SET lease_until = extract(epoch FROM now()) - 0.001 WHERE name = '{name}'")


class Node(Server):
    def __init__(self, cluster, name, links, **overrides):
        (folder := cluster.folder / name).mkdir(exist_ok=True)
        super().__init__(folder, command=None, node_name=name, **cluster.settings(links) | overrides)
        self.name, self.links, self._environment = name, links, cluster.store_environment(links)

    def start(self, within_s=900):
        with mock.patch.dict(os.environ, self._environment):
            return super().start(within_s)

    def __exit__(self, *_):
        """After a kill, a new server is needed to take the sandboxes down."""
        if self.links:
            self.links.mend()
        if self.process.poll() is not None and (self.sandboxes() or self.staged()):
            self.start()
        self.stop()


class Cluster(Shared):
    """As a context, it stops its nodes at the end. `front` passes each connection to the next node."""

    def __init__(self, stores, folder, **overrides):
        super().__init__(stores, folder)
        self.overrides, self.nodes, self._stack = overrides, [], ExitStack()
        self.templates = []
        """Blobs to give each new node, which take seconds to build."""

    def __enter__(self):
        self._front = self.proxy()
        self.front = SimpleNamespace(
            url=f"http://127.0.0.1:{self._front.port}", port=self._front.port, overrides={}
        )
        return self

    def __exit__(self, *_):
        with self._stack:
            for node in self.nodes:
                if node.links:
                    node.links.mend()
            # Deleting beats moving.
            for node in [node for node in self.nodes if node.process.poll() is None][:1]:
                while left := node.call("GET", "/v1/sessions")["items"]:
                    for session in left:
                        node.call("DELETE", f"/v1/sessions/{session['id']}")

    def skip_image_upload(self):
        """List the default image as uploaded, which takes long. The nodes share it, so none will fetch it."""

        async def create_tables():
            async with open_stores(Settings(**self.settings())):
                pass

        with mock.patch.dict(os.environ, self.store_environment()), ThreadPoolExecutor(1) as thread:
            thread.submit(lambda: asyncio.run(create_tables())).result()
        name = Asset("images", (ASSETS / "images/names/default").resolve().name).blob
        self.sql(f"INSERT INTO objects (key, name, created_at) VALUES ('none', '{name}', 0)")
        return self

    def add(self, name, *, can_be_cut=False, **overrides):
        links = Links(self.stores, self._stack) if can_be_cut else None
        node = Node(self, name, links, **self.overrides | overrides)
        for template in self.templates:
            (node.data_dir / "saved").mkdir(mode=0o700, parents=True, exist_ok=True)
            shutil.copy(template, node.data_dir / "saved")
        self._stack.enter_context(node)
        self.nodes.append(node)
        self._front.ports.append(node.port)
        return node

    def proxy(self):
        """Return a proxy that lasts as long as the nodes. Give it their ports."""
        return self._stack.enter_context(TcpProxy())

    def errors(self):
        return [error for node in self.nodes for error in node.errors()]
