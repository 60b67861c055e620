"""Setting up the Kubernetes backend: checking the RuntimeClass, and surveying the images."""

import asyncio
import re
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

from interpreter.errors import SetupError
from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.host_tools import Progress
from interpreter.sandbox.kubernetes import images
from interpreter.sandbox.kubernetes.api import Api, Document, NotFound, find_access, own_namespace
from interpreter.sandbox.kubernetes.backend import KubernetesBackend
from interpreter.sandbox.kubernetes.launcher import PodLauncher
from interpreter.sandbox.kubernetes.pods import Pods
from interpreter.sandbox.ownership import owner_id
from interpreter.settings import Settings

_SHARED_KERNEL_HANDLER = re.compile(r"(.*-)?(runc|crun|youki)|(runc|nvidia)(-.*)?")
_GVISOR_HANDLER = re.compile(r"runsc|gvisor")
_NEEDS_ISOLATION = (
    "Untrusted code is never run on a node's own kernel. Set runtime_class to a RuntimeClass that isolates "
    "its pods, such as gVisor's or Kata's."
)


def set_up(settings: Settings, data_folder: Path, progress: Progress) -> KubernetesBackend:
    """Return the backend for a data folder, or raise `SetupError`. Blocking."""
    if settings.runtime_class is None:
        raise SetupError(f"The kubernetes backend has no runtime_class. {_NEEDS_ISOLATION}")
    if settings.default_image not in settings.kubernetes_images:
        raise SetupError(
            f"kubernetes_images has no container image for {settings.default_image!r}. Build one with "
            f"images/kernel.Dockerfile, and name it as in {settings.default_image}=team/kernel:1."
        )
    work = _set_up(settings, Api(find_access(settings)), data_folder, progress)
    outcome: Future[KubernetesBackend] = Future()

    def run() -> None:
        try:
            outcome.set_result(asyncio.run(work))
        except BaseException as error:
            outcome.set_exception(error)

    # The caller may have an event loop of its own. A daemon, so that Ctrl-C need not wait for a pull.
    Thread(target=run, daemon=True).start()
    return outcome.result()


@contextmanager
def _during_setup(action: str) -> Iterator[None]:
    try:
        yield
    except (SandboxError, SetupError) as error:
        raise SetupError(f"Could not {action}: {error}") from None


def require_isolation(runtime_class: Document) -> str:
    """Return a RuntimeClass's handler. Raise `SetupError` if that is known to share the node's kernel."""
    name, handler = runtime_class["metadata"]["name"], str(runtime_class["handler"])
    if _SHARED_KERNEL_HANDLER.fullmatch(handler):
        raise SetupError(f"The RuntimeClass {name!r} has the handler {handler}. {_NEEDS_ISOLATION}")
    return handler


async def _find_server_pod(settings: Settings, api: Api) -> Document | None:
    """Return the server's own pod, if that is in the sandboxes' namespace and so can own them."""
    is_beside_sandboxes = own_namespace(settings) == api.access.namespace
    name = settings.kubernetes_pod_name or (socket.gethostname() if is_beside_sandboxes else None)
    try:
        return await api.pod(name) if name else None
    except NotFound:
        raise SetupError(
            f"the namespace {api.access.namespace} has no pod {name}. Set kubernetes_pod_name to its name."
        ) from None


async def _set_up(settings: Settings, api: Api, data_folder: Path, progress: Progress) -> KubernetesBackend:
    with _during_setup(f"read the RuntimeClass {settings.runtime_class!r}"):
        runtime_class = await api.runtime_class(str(settings.runtime_class))
    is_on_gvisor = bool(_GVISOR_HANDLER.search(require_isolation(runtime_class)))
    with _during_setup("find the server's own pod"):
        pods = Pods(api, owner_id(data_folder), await _find_server_pod(settings, api))
    with _during_setup("list the sandboxes' pods"):
        await pods.load()
    launcher, surveyed = PodLauncher(settings, pods, is_on_gvisor=is_on_gvisor), []
    for name, reference in settings.kubernetes_images.items():
        progress(f"Image {name}: inspecting {reference} in a pod")
        with _during_setup(f"use the image {reference}"):
            # The data folder may be the only one that the server can write.
            found = await images.survey(launcher, name, reference, settings.start_timeout_s, data_folder)
        surveyed.append(found)
    return KubernetesBackend(settings, launcher, surveyed)
