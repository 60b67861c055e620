"""The server's start-up, main loop and shutdown."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from tornado.netutil import bind_sockets

from interpreter.api.app import make_application
from interpreter.api.base_handlers import Services
from interpreter.api.connections import GuardedServer
from interpreter.cluster import require_cluster_extra
from interpreter.common import limits
from interpreter.common.shared_settings import stored_token
from interpreter.errors import SetupError
from interpreter.observability import logs, telemetry
from interpreter.policy import operator_token
from interpreter.sandbox.contract import Backend
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.images.references import allowed_registries
from interpreter.sandbox.provision import check_sandbox_starts, provision
from interpreter.server.core import open_core
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.run_queue import RunQueue
from interpreter.settings import Settings
from interpreter.sign_in import require_oidc_extra
from interpreter.store import lock
from interpreter.volumes import shared_folders

logger = logging.getLogger(__name__)

# Time for the replies that a shutdown has ended to reach their clients.
_SHUTDOWN_GRACE_S = 0.2


def serve(settings: Settings, progress: Progress, on_ready: Callable[[str, str], None]) -> None:
    """Run the server until SIGINT, SIGTERM or SIGHUP. `on_ready` gets the URL and the operator's token."""
    # Each sandbox takes a few descriptors, and the usual allowance of 1,024 would not last.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with lock.exclusive(settings.data_dir):
        # A taken port should be known before minutes are spent on an image.
        for listener in _listen(settings):
            listener.close()
        tls = _tls_context(settings)
        shared_folders.check(settings)
        allowed_registries(settings.image_registries)
        if settings.oidc:
            require_oidc_extra()
        if settings.is_in_cluster:
            _prepare_node(settings, progress)
        backend = provision(settings, settings.data_dir / "sandboxes", progress)
        token = operator_token.ensure_token(settings)
        logs.configure(settings.log_level, [token])
        with telemetry.export_spans(settings.otlp_endpoint):
            asyncio.run(_serve(settings, backend, token, tls, on_ready))


def _prepare_node(settings: Settings, progress: Progress) -> None:
    """Check a node's settings against its cluster, and obtain the cluster's default image."""
    if stored_token(settings) is None:
        raise SetupError("A node makes no token of its own. Set operator_token, to the same on all nodes.")
    if settings.node_url is None and settings.host in ("0.0.0.0", "::"):
        raise SetupError(
            f"Other nodes cannot reach this one at {settings.host}. Set node_url, such as http://10.0.0.5:{settings.port}."
        )
    if settings.audit_archive_url:
        raise SetupError("A node seals its audit records into object_store_url. Unset audit_archive_url.")
    require_cluster_extra()
    from interpreter.cluster.commands import prepare_node

    asyncio.run(prepare_node(settings, progress))


def _listen(settings: Settings) -> list[socket.socket]:
    try:
        return bind_sockets(settings.port, settings.host, backlog=1024)
    except OSError as error:
        message = f"Cannot listen on {settings.host} port {settings.port}: {error.strerror}."
        raise SetupError(f"{message} Choose another with --host or --port.") from None


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert_path is None:
        return None

    def refuse_passphrase() -> str:
        raise SetupError("tls_key_path: the key has a passphrase. Remove that with `openssl pkey`.")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    files = " and ".join(map(str, filter(None, (settings.tls_cert_path, settings.tls_key_path))))
    try:
        context.load_cert_chain(settings.tls_cert_path, settings.tls_key_path, refuse_passphrase)
    except ssl.SSLError as error:
        is_mismatch = error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
        why = (
            "the key is not the certificate's"
            if is_mismatch
            else "a certificate and its key, as PEM, are needed"
        )
        raise SetupError(f"Cannot serve TLS with {files}: {why}.") from None
    except OSError as error:
        raise SetupError(f"Cannot serve TLS with {files}: {error.strerror}.") from None
    return context


@asynccontextmanager
async def running_core(
    settings: Settings, backend: Backend, folder: Path, token: str
) -> AsyncIterator[SessionManager]:
    """Yield the session manager of a single server in a folder, with no HTTP."""
    async with open_core(settings, backend, folder, token) as core:
        yield core.manager


def _url(settings: Settings, port: int) -> str:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"http{'s' if settings.tls_cert_path else ''}://{host}:{port}"


@asynccontextmanager
async def running_server(
    settings: Settings, backend: Backend, token: str, tls: ssl.SSLContext | None = None
) -> AsyncIterator[str]:
    """Serve HTTP on top of the core, and yield the URL. Leaving the context shuts down cleanly."""
    # Bind first: failing later would hibernate the sessions that had just been adopted.
    sockets = _listen(settings)
    # With port 0 it is known only now, and no TCP rule may lead to it.
    settings.port = sockets[0].getsockname()[1]
    own_url = _url(settings, settings.port)
    node_url = (settings.node_url or own_url) if settings.is_in_cluster else None
    async with open_core(settings, backend, settings.data_dir, token, node_url) as core:
        manager, node, forwarder = core.manager, core.node, None
        if node:
            from interpreter.api.forwarding import Forwarder

            forwarder = Forwarder(node)
        script_queue = RunQueue(settings.run_code_concurrency or len(os.sched_getaffinity(0)) + 1)
        services = Services(
            settings, manager.access_control, manager, core.images, script_queue, forwarder, core.sign_in
        )
        http = GuardedServer(
            make_application(services),
            ssl_options=tls,
            chunk_size=256 * limits.KIB,
            max_body_size=limits.MAX_JSON_BYTES,
        )
        http.anonymous = services.anonymous_connections
        http.add_sockets(sockets)
        url = own_url + settings.base_path
        capacity = {
            "max_sessions": manager.admission.max_sessions,
            "total_memory_mb": manager.admission.total_memory_mb,
        }
        logger.info("serving", extra={"url": url, **capacity})
        try:
            yield url
        finally:
            logger.info("shutting down")
            if forwarder:
                await forwarder.drain()
            http.stop()
            manager.refuse_new_work()
            await core.images.stop_imports()
            if forwarder:
                await forwarder.finish_forwarding()
            await asyncio.sleep(_SHUTDOWN_GRACE_S)
            await http.close_all_connections()


async def _serve(
    settings: Settings,
    backend: Backend,
    token: str,
    tls: ssl.SSLContext | None,
    on_ready: Callable[[str, str], None],
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hang-up is not a request to stop.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # Before any session is adopted: a failure after that would hibernate them all.
    await check_sandbox_starts(backend, settings)
    # Objects loaded by now live for good, so the garbage collector need not scan them. Sessions do not.
    gc.freeze()
    async with running_server(settings, backend, token, tls) as url:
        gc.enable()
        on_ready(url, token)
        await stop.wait()
