"""The pods of one data folder: making, finding and removing them."""

import asyncio
import time
from contextlib import suppress

from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.kubernetes import spec, status
from interpreter.sandbox.kubernetes.api import Api, Document, Unreachable
from interpreter.sandbox.ownership import SANDBOX, OwnedSandboxes, container_name

_RETRY_S = 0.5


class Pods(OwnedSandboxes):
    """The set of pods that a data folder owns."""

    def __init__(self, api: Api, owner: str, server_pod: Document | None) -> None:
        """With `server_pod`, Kubernetes deletes all these pods when that one goes."""
        super().__init__(owner)
        self.api = api
        self._owner_references = []
        if server_pod:
            name, uid = server_pod["metadata"]["name"], server_pod["metadata"]["uid"]
            reference = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid, "controller": True}
            self._owner_references.append(reference)

    async def load(self) -> None:
        """Find the pods that earlier servers of this data folder left."""
        self.ids = await self._list_ids()

    async def _list_ids(self) -> set[str]:
        return {pod["metadata"]["labels"][SANDBOX] for pod in await self.api.pods(self._selector)}

    async def _remove(self, sandbox_id: str) -> None:
        await self.api.delete_pod(container_name(sandbox_id))

    async def run(self, sandbox_id: str, pod_spec: Document, within_s: float) -> Document:
        """Create a pod, and return it once its container runs. If this fails, the caller removes it."""
        metadata = {
            "name": container_name(sandbox_id),
            "labels": self.labels(sandbox_id),
            "ownerReferences": self._owner_references,
        }
        self.ids.add(sandbox_id)
        pod = await self._create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec})
        spec.require_unchanged(pod_spec, pod["spec"])
        try:
            async with asyncio.timeout(within_s):
                while not _has_started(pod):
                    with suppress(Unreachable):
                        pod = await self._next_version(pod)
                        continue
                    await asyncio.sleep(_RETRY_S)
        except TimeoutError:
            raise SandboxError(
                f"its pod did not start in {within_s:g} s: {status.why_pending(pod)}"
            ) from None
        return pod

    async def _create(self, manifest: Document) -> Document:
        """Create a pod. If cancelled, still wait for the answer, or the removal might overtake it."""
        creating = asyncio.create_task(self.api.create_pod(manifest))
        try:
            return await asyncio.shield(creating)
        except asyncio.CancelledError:
            await asyncio.gather(creating, return_exceptions=True)
            raise

    async def find(self, sandbox_id: str, within_s: float) -> Document:
        """Return one of these pods, asking again for a while if the API server cannot answer."""
        if sandbox_id not in self.ids:
            raise SandboxError("its pod is gone")
        deadline = time.monotonic() + within_s
        while True:
            try:
                return await self.api.pod(container_name(sandbox_id))
            except Unreachable:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_RETRY_S)

    async def _next_version(self, pod: Document) -> Document:
        """Wait for a pod to change, and return it."""
        name = pod["metadata"]["name"]
        async with self.api.watch_pod(name, pod["metadata"]["resourceVersion"]) as events:
            event: Document = await anext(events, {})
        if event.get("type") == "MODIFIED":
            return dict(event["object"])
        # The pod is gone, or the watch has failed.
        await asyncio.sleep(_RETRY_S)
        return await self.api.pod(name)


def _has_started(pod: Document) -> bool:
    if ending := status.ending(pod):
        raise SandboxError(ending.cause)
    return status.is_running(pod)
