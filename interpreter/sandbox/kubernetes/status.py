"""Reading what a pod's status says of its sandbox."""

from typing import NamedTuple

from interpreter.sandbox.kubernetes.api import Document

# The kubelet would retry these for good.
_FATAL_WAITS = {
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "CreateContainerError",
}


class Ending(NamedTuple):
    """Why a pod's sandbox does not run, and never will."""

    cause: str
    is_out_of_memory: bool = False


def _container(pod: Document) -> Document:
    return next(iter(pod.get("status", {}).get("containerStatuses") or ()), {})


def _describe(state: Document) -> str:
    return ": ".join(str(state[key]) for key in ("reason", "message") if state.get(key))[:1000]


def is_running(pod: Document) -> bool:
    return "running" in _container(pod).get("state", {})


def image_id(pod: Document) -> str:
    return str(_container(pod).get("imageID", ""))


def ending(pod: Document) -> Ending | None:
    """Return why a pod has ended, or None if it runs or may yet."""
    status, state = pod.get("status", {}), _container(pod).get("state", {})
    if pod["metadata"].get("deletionTimestamp"):
        return Ending("its pod was deleted")
    # An eviction's reason is here, and says more than the container's.
    if status.get("phase") == "Failed" and status.get("reason"):
        return Ending(f"its pod failed ({_describe(status)})")
    if ended := state.get("terminated"):
        cause = f"its container exited with status {ended.get('exitCode')} ({_describe(ended)})"
        return Ending(cause, ended.get("reason") == "OOMKilled")
    if state.get("waiting", {}).get("reason") in _FATAL_WAITS:
        return Ending(f"its container cannot start ({_describe(state['waiting'])})")
    return Ending("its pod has ended") if status.get("phase") in ("Failed", "Succeeded") else None


def why_pending(pod: Document) -> str:
    """Return what a pod that has not started is waiting for."""
    for condition in pod.get("status", {}).get("conditions") or ():
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return _describe(condition)
    waiting = _describe(_container(pod).get("state", {}).get("waiting", {})) or "Pending"
    return f"{waiting}; the namespace's events say more"
