"""The real egress proxy and its secrets on a loopback port, for clients in the test's own process."""

import asyncio
import threading
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace

import requests
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from interpreter.egress.certificates import CertificateAuthority
from interpreter.egress.outbound_proxy import OutboundProxy
from interpreter.egress.package_index import PackageIndex
from interpreter.egress.proxy import ProxyConnection
from interpreter.egress.request_record import EgressError
from interpreter.egress.resolver import Resolver
from interpreter.egress.service import EgressService
from interpreter.egress.upstream import Dialer, UpstreamSocket
from interpreter.models.admin import SecretRequest
from interpreter.models.policy import Policy
from interpreter.policy.audited_store import AuditedStore
from interpreter.policy.secrets import Secrets
from interpreter.store.keys import Keyring
from interpreter.store.registry import notify
from tests.policy.test_egress_rules import rules
from tests.support import aws
from tests.support.origin import AUTHORITY

_OWN_AUTHORITY = CertificateAuthority(b"the gateway in tests")
_ADMIN = SimpleNamespace(actor="test")


class _Registry:
    def __init__(self):
        self._listeners = {}

    async def watch(self, kind, listener):
        self._listeners[kind] = listener

    def locked(self):
        return nullcontext()

    async def change(self, documents, _):
        notify(self._listeners, documents)


class Gateway:
    """It is the context of one session too. Only the names in `names` resolve, and no DNS is asked."""

    blocked_reason = None

    def __init__(self, folder):
        self.project = SimpleNamespace(id="p", org="acme", policy=Policy(), enforce_rate_limit=lambda _: None)
        self.session_id = "a-session"
        self.placeholder_seeds, self.notes, self.records, self.names = ["seed"], [], [], {}
        self.misused = []
        self.allow("127.0.0.1")
        self.ca_path = str(folder / "trusted.pem")
        (folder / "trusted.pem").write_text(_OWN_AUTHORITY.certificate + AUTHORITY.certificate)
        (folder / "origins.pem").write_text(AUTHORITY.certificate)
        secrets = Secrets(AuditedStore(_Registry()), Keyring(folder / "keys"))
        dialer = Dialer([folder / "origins.pem"])
        self.service = EgressService(_OWN_AUTHORITY, Resolver(self._look_up), dialer, PackageIndex(), secrets)
        self._loop, self._tasks, self._faults = asyncio.new_event_loop(), set(), []

    def _look_up(self, name):
        if name not in self.names:
            raise OSError
        return [self.names[name]]

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.run(self.service.secrets.load())
        self._server = self.run(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.port = self._server.sockets[0].getsockname()[1]
        self.proxies = dict.fromkeys(("http", "https"), f"http://127.0.0.1:{self.port}")
        return self

    def __exit__(self, *_):
        async def stop():
            self._server.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

        self.run(stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        assert self._faults == []

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        try:
            with suppress(asyncio.CancelledError):
                await ProxyConnection(self.service, self).serve(UpstreamSocket(reader, writer))
        except Exception as fault:
            self._faults.append(fault)
        finally:
            writer.close()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    @contextmanager
    def audit(self, record):
        async def record_start(_):
            self.records.append(record)

        try:
            yield SimpleNamespace(
                record_start=record_start, add_note=self.notes.append, note_misuse=self.misused.extend
            )
        except EgressError as refusal:
            self.notes.append(record.describe_refusal(refusal))
            raise

    def allow(self, *matches):
        self.project.egress = rules(*matches)

    def go_through(self, url, bypass=(), resolves=()):
        proxy = OutboundProxy(url, bypass, resolves, self.service.dialer)
        self.service = replace(self.service, outbound_proxy=proxy)

    def set_secret(self, request, name="AWS"):
        self.run(self.service.secrets.put(_ADMIN, self.project, name, SecretRequest(**request)))

    def delete_secret(self, name="AWS"):
        self.run(self.service.secrets.delete(_ADMIN, self.project.id, name))

    @property
    def env(self):
        return self.service.environment(self) | self.service.placeholders(self)

    def client(self, service, server, variable="AWS_ACCESS_KEY_ID", **config):
        key = self.env[variable]
        return aws.client(service, server.url, key, key, self.ca_path, proxies=self.proxies, **config)

    def request(self, method, url, **options):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, url, proxies=self.proxies, verify=self.ca_path, **options)

    def signed(self, method, url, service="s3", data=None, **headers):
        """Send any request, signed with the placeholder for any service."""
        key = self.env["AWS_ACCESS_KEY_ID"]
        request = AWSRequest(method, url, {k.replace("_", "-"): v for k, v in headers.items()}, data)
        signer = S3SigV4Auth if service == "s3" else SigV4Auth
        signer(Credentials(key, key), service, "us-east-1").add_auth(request)
        return self.request(method, url, headers=dict(request.headers), data=data)
