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
from contextlib import asynccontextmanager, closing
from pathlib import Path

from tornado.netutil import bind_sockets

from interpreter.api.app import make_application
from interpreter.api.base_handlers import Services
from interpreter.api.connections import GuardedServer
from interpreter.common import limits
from interpreter.egress import package_index
from interpreter.egress.certificates import CertificateAuthority
from interpreter.egress.resolver import Resolver
from interpreter.egress.service import EgressService
from interpreter.egress.upstream import Dialer
from interpreter.errors import SetupError
from interpreter.observability import logs, telemetry
from interpreter.policy import operator_token
from interpreter.policy.access_control import AccessControl
from interpreter.sandbox.contract import Backend
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.provision import check_sandbox_starts, provision
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.run_queue import RunQueue
from interpreter.sessions.state.log import Stores
from interpreter.settings import Settings
from interpreter.store import lock
from interpreter.store.blobs import Blobs
from interpreter.store.database import Database
from interpreter.store.keys import Keyring
from interpreter.store.queries import Store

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
        backend = provision(settings, settings.data_dir / "sandboxes", progress)
        token = operator_token.ensure_token(settings)
        logs.configure(settings.log_level, [token])
        with telemetry.export_spans(settings.otlp_endpoint):
            asyncio.run(_serve(settings, backend, token, tls, on_ready))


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
    """Open the stores, policy and egress gateway, and yield the session manager, with no HTTP."""
    keyring = Keyring(settings.keys_dir or folder / "keys")
    blobs = Blobs(folder / "saved", keyring, settings.max_saved_mb)
    packages = (
        package_index.from_pip_config() if settings.allow_package_index else package_index.PackageIndex()
    )
    dialer = Dialer([*filter(None, [settings.egress_ca_path]), *packages.ca_paths])
    with (
        closing(Database(folder / "cellblock.db", keyring)) as database,
        closing(Database(None, keyring)) as in_memory,
    ):
        access_control = AccessControl(database, keyring, token, packages.rules)
        await access_control.load()
        egress_service = EgressService(
            CertificateAuthority(keyring.current.secret), Resolver(), dialer, packages, access_control.secrets
        )
        stores = Stores(Store(database), Store(in_memory, access_control.audit))
        manager = SessionManager(settings, backend, stores, blobs, access_control, egress_service)
        await manager.open()
        try:
            yield manager
        finally:
            await manager.close()


@asynccontextmanager
async def running_server(
    settings: Settings, backend: Backend, token: str, tls: ssl.SSLContext | None = None
) -> AsyncIterator[str]:
    """Serve HTTP on top of the core, and yield the URL. Leaving the context shuts down cleanly."""
    # Bind first: failing later would hibernate the sessions that had just been adopted.
    sockets = _listen(settings)
    async with running_core(settings, backend, settings.data_dir, token) as manager:
        script_queue = RunQueue(settings.run_code_concurrency or len(os.sched_getaffinity(0)) + 1)
        services = Services(settings, manager.access_control, manager, script_queue)
        http = GuardedServer(
            make_application(services),
            ssl_options=tls,
            chunk_size=256 * limits.KIB,
            max_body_size=limits.MAX_JSON_BYTES,
        )
        http.anonymous = services.anonymous_connections
        http.add_sockets(sockets)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http{'s' if tls else ''}://{host}:{sockets[0].getsockname()[1]}{settings.base_path}"
        capacity = {
            "max_sessions": manager.admission.max_sessions,
            "total_memory_mb": manager.admission.total_memory_mb,
        }
        logger.info("serving", extra={"url": url, **capacity})
        try:
            yield url
        finally:
            logger.info("shutting down")
            http.stop()
            manager.refuse_new_work()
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
