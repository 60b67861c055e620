"""Assembles the core on its stores: a single server's own, or a cluster's."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from interpreter.alerts.dispatcher import AlertDispatcher
from interpreter.cluster import identity
from interpreter.egress import package_index
from interpreter.egress.certificates import CertificateAuthority
from interpreter.egress.outbound_proxy import OutboundProxy
from interpreter.egress.resolver import Resolver
from interpreter.egress.service import EgressService
from interpreter.egress.upstream import Dialer
from interpreter.policy.access_control import AccessControl
from interpreter.project_images.service import ProjectImages
from interpreter.project_images.sharing import ImageSharing
from interpreter.sandbox.contract import Backend
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.state.coordinator import Coordinator
from interpreter.sessions.state.log import Stores
from interpreter.settings import Settings
from interpreter.store.audit import AuditTable
from interpreter.store.audit_archive import Archive
from interpreter.store.audit_retention import RetainedAudit, start_archiving
from interpreter.store.blobs import Blobs
from interpreter.store.database import Database
from interpreter.store.keys import Keyring
from interpreter.store.queries import Store
from interpreter.store.registry import LocalRegistry
from interpreter.store.shared_tables import LocalTables

if TYPE_CHECKING:
    from interpreter.cluster.node import Node
    from interpreter.sign_in.service import SignIn


class Core(NamedTuple):
    """All of a server but its front doors."""

    manager: SessionManager
    images: ProjectImages
    node: "Node | None"
    sign_in: "SignIn | None"


@asynccontextmanager
async def open_core(
    settings: Settings, backend: Backend, folder: Path, token: str, node_url: str | None = None
) -> AsyncIterator[Core]:
    """Open the stores, policy and egress gateway, and yield the core. With `node_url`, join the cluster."""
    keyring = Keyring(settings.keys_dir or folder / "keys")
    blobs = Blobs(folder / "saved", keyring, settings.max_saved_mb)
    packages = (
        package_index.from_pip_config() if settings.allow_package_index else package_index.PackageIndex()
    )
    dialer = Dialer([*filter(None, [settings.egress_ca_path]), *packages.ca_paths])
    outbound_proxy = None
    if settings.egress_proxy_url:
        url = settings.egress_proxy_url.get_secret_value()
        outbound_proxy = OutboundProxy(
            url, settings.egress_proxy_bypass, settings.egress_proxy_resolves, dialer
        )
    async with AsyncExitStack() as stack:
        database = stack.enter_context(closing(Database(folder / "cellblock.db", keyring)))
        in_memory = stack.enter_context(closing(Database(None, keyring)))
        node, audit = None, RetainedAudit(database, Archive(settings.audit_archive_url, folder))
        if node_url:
            from interpreter.cluster.node import joined

            node = await stack.enter_async_context(
                joined(settings, backend, database, blobs, node_url, token)
            )
        else:
            await identity.require_single_server(database)
        stores = Stores(Store(database), Store(in_memory, AuditTable(database)))
        assert database.sealer is not None
        access_control = AccessControl(
            node.registry if node else LocalRegistry(database),
            node.audit if node else audit,
            keyring,
            token,
            packages.rules,
            settings.oidc,
            database.sealer,
        )
        await access_control.load()
        egress_service = EgressService(
            CertificateAuthority(keyring.current.secret),
            Resolver(),
            dialer,
            packages,
            access_control.secrets,
            outbound_proxy,
            settings.aws_sts_endpoint_url,
        )
        tables = node.tables if node else LocalTables(stores.on_disk, [stores.in_memory])
        coordinator = await node.coordinate(stores, access_control.projects) if node else Coordinator()
        manager = SessionManager(
            settings, backend, stores, blobs, access_control, egress_service, tables, coordinator
        )
        if node:
            await node.start(manager)
            stack.push_async_callback(node.leave)
        # First, as the sessions that are recovered, and the collection of assets, go by these names.
        sharing = node.image_sharing if node else ImageSharing(access_control.store)
        images = ProjectImages(settings, backend, access_control, sharing, folder)
        await stack.enter_async_context(images.running())
        alerts = AlertDispatcher(tables.alerts, access_control, manager.background)
        stack.push_async_callback(alerts.store_raised)
        await manager.open()
        stack.push_async_callback(manager.close)
        stack.callback(alerts.start().cancel)
        # A node seals its records into the object store within seconds.
        if settings.audit_retention_s and not node:
            stack.callback(start_archiving(audit, settings.audit_retention_s, manager.background).cancel)
        if node:
            node.start_moves()
        sign_in = None
        if settings.oidc:
            from interpreter.sign_in.service import SignIn

            sign_in = SignIn(settings.oidc, access_control, manager.background)
            stack.callback(sign_in.start().cancel)
        yield Core(manager, images, node, sign_in)
