"""The record of what a sandbox was made from. Its checkpoint restores only where all of that is the same."""

import hashlib
import os
import re
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel


class Origin(BaseModel):
    """The runsc, image, supervisor, flags and OCI spec that a sandbox was started with."""

    format: Literal[1] = 1
    runsc: str
    image: str
    supervisor: str
    """`runsc`, `image` and `supervisor` are digests, which name folders among the assets."""
    flags: list[str]
    spec: dict[str, Any]
    """The OCI spec, without host paths. It is kept, since a later release may write another."""
    shown_memory_mb: int | None = None
    """The total in its /proc/meminfo. None is the host's, on which the supervisor of 0.1.0 relies."""
    cpu: str
    """A fingerprint, only to tell templates apart: runsc itself decides whether another CPU will do."""


@cache
def this_cpu() -> str:
    """Return a fingerprint of this host's architecture, CPU count and CPU features."""
    features = re.search(r"^(flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    described = f"{os.uname().machine} {len(os.sched_getaffinity(0))} {features[0] if features else ''}"
    return hashlib.sha256(described.encode()).hexdigest()[:16]
