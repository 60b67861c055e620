"""A client for the few routes of Kubernetes' API that the backend uses."""

import asyncio
import json
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from interpreter.common.limits import MIB
from interpreter.errors import SetupError
from interpreter.sandbox.contract import SandboxError
from interpreter.settings import Settings

Document = dict[str, Any]

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_S, _CLOSE_WAIT_S = 10, 0.2
_ATTACH_PROTOCOL = "v4.channel.k8s.io"


class NotFound(SandboxError):
    """The API server's answer that it has no such object."""


class Unreachable(SandboxError):
    """A failure to reach the API server, or its answer that it cannot serve now."""


class Access(NamedTuple):
    """Where the API server is, how to authenticate both ends, and the namespace of the sandboxes."""

    url: str
    token_path: str
    ca_path: str
    """Empty for the system's certificates."""
    namespace: str


def own_namespace(settings: Settings) -> str | None:
    """Return the namespace of the server's pod, or None unless the server uses that pod's credentials."""
    path = SERVICE_ACCOUNT / "namespace"
    return path.read_text().strip() if settings.kubernetes_url is None and path.exists() else None


def find_access(settings: Settings) -> Access:
    """Return the access that the settings name, or else that of the server's pod."""
    namespace = settings.kubernetes_namespace or own_namespace(settings)
    if settings.kubernetes_url:
        # A pod's own token is never sent to another address.
        if not (settings.kubernetes_token_path and namespace):
            raise SetupError("kubernetes_url needs kubernetes_token_path and kubernetes_namespace.")
        token_path, ca_path = settings.kubernetes_token_path, settings.kubernetes_ca_path or ""
        return Access(settings.kubernetes_url, str(token_path), str(ca_path), namespace)
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    if not (host and namespace):
        raise SetupError(
            "The server is not in a pod that has a service account's token. Give its pod one, or set "
            "kubernetes_url, kubernetes_token_path and kubernetes_namespace."
        )
    return Access(
        f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        str(settings.kubernetes_token_path or SERVICE_ACCOUNT / "token"),
        str(settings.kubernetes_ca_path or SERVICE_ACCOUNT / "ca.crt"),
        namespace,
    )


def _error(status: int, message: object) -> SandboxError:
    kind = NotFound if status == 404 else Unreachable if status == 429 or status >= 500 else SandboxError
    return kind(f"Kubernetes said: {str(message)[:1000]}")


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if response.status >= 300:
        message = f"{response.status} {response.reason}"
        with suppress(ValueError, KeyError, TypeError):
            message = json.loads(await response.read())["message"]
        raise _error(response.status, message)


class Api:
    """The API server. Each call has a connection of its own, so any event loop may make it."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self._pods = f"/api/v1/namespaces/{access.namespace}/pods"
        try:
            self._tls = ssl.create_default_context(cafile=access.ca_path or None)
        except OSError as error:
            raise SetupError(f"Cannot read certificates from {access.ca_path}: {error.strerror}.") from None

    def _read_token(self) -> str:
        """Read the token anew, since the kubelet replaces it before it expires."""
        try:
            token = Path(self.access.token_path).read_text(errors="replace").strip()
        except OSError as error:
            raise SandboxError(f"{self.access.token_path} cannot be read: {error.strerror}") from None
        if not (token and token.isascii() and token.isprintable()):
            raise SandboxError(f"{self.access.token_path} holds no token")
        return token

    @asynccontextmanager
    async def _client(self, total_s: float | None) -> AsyncIterator[aiohttp.ClientSession]:
        """Yield an HTTP client, and turn its errors into `SandboxError`."""
        try:
            async with aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=self._tls),
                headers={"Authorization": f"Bearer {self._read_token()}"},
                timeout=aiohttp.ClientTimeout(total=total_s, connect=_TIMEOUT_S),
                read_bufsize=MIB,
            ) as client:
                yield client
        except aiohttp.WSServerHandshakeError as error:
            raise _error(error.status, f"status {error.status} to an attach") from None
        except aiohttp.ClientConnectorCertificateError as error:
            why = getattr(error.certificate_error, "verify_message", error)
            raise SandboxError(f"the certificate of {self.access.url} is not trusted: {why}") from None
        except (aiohttp.ClientError, OSError, json.JSONDecodeError) as error:
            raise Unreachable(f"Kubernetes does not answer at {self.access.url}") from error

    async def _call(
        self, method: str, path: str, body: Document | None = None, query: Mapping[str, str] | None = None
    ) -> Document:
        async with (
            self._client(_TIMEOUT_S) as client,
            client.request(
                method, self.access.url + path, json=body, params=query, allow_redirects=False
            ) as response,
        ):
            await _require_success(response)
            return dict(json.loads(await response.read()))

    async def runtime_class(self, name: str) -> Document:
        return await self._call("GET", f"/apis/node.k8s.io/v1/runtimeclasses/{name}")

    async def create_pod(self, pod: Document) -> Document:
        """Create a pod, and return it as it was admitted."""
        return await self._call("POST", self._pods, pod)

    async def pod(self, name: str) -> Document:
        return await self._call("GET", f"{self._pods}/{name}")

    async def pods(self, selector: str) -> list[Document]:
        return list((await self._call("GET", self._pods, query={"labelSelector": selector}))["items"])

    async def delete_pod(self, name: str) -> None:
        with suppress(NotFound):
            await self._call("DELETE", f"{self._pods}/{name}", {"gracePeriodSeconds": 0})

    @asynccontextmanager
    async def watch_pod(self, name: str, since: str) -> AsyncIterator[AsyncIterator[Document]]:
        """Yield a pod's events after a resource version. The caller bounds the wait."""
        query = {"watch": "1", "fieldSelector": f"metadata.name={name}", "resourceVersion": since}
        async with (
            self._client(None) as client,
            client.get(self.access.url + self._pods, params=query, allow_redirects=False) as response,
        ):
            await _require_success(response)
            yield (json.loads(line) async for line in response.content)

    @asynccontextmanager
    async def attach(self, name: str, container: str) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """Yield a socket to a container's stdio. Each message starts with its descriptor's number."""
        query = {"container": container, "stdin": "1", "stdout": "1", "stderr": "1"}
        url = f"{self.access.url}{self._pods}/{name}/attach"
        async with self._client(None) as client:
            async with asyncio.timeout(_TIMEOUT_S):
                socket = await client.ws_connect(url, params=query, protocols=[_ATTACH_PROTOCOL])
            try:
                yield socket
            finally:
                # If the peer is gone, the timeout drops the connection.
                with suppress(TimeoutError):
                    await asyncio.wait_for(socket.close(), _CLOSE_WAIT_S)
