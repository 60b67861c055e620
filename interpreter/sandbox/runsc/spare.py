"""A spare runsc: one that has started its processes, and waits to be told which checkpoint to restore.

It is an ordinary `runsc restore`, held up by an OCI hook. It has run no code, and serves one sandbox.
"""

import os
from pathlib import Path
from typing import Any, NamedTuple

from interpreter.sandbox.runsc.folder import SandboxFolder, SandboxMetadata
from interpreter.sandbox.runsc.sandbox import RunscSandbox

# Waits for a line on the sandbox's stdin. Opening that both ways first cannot block, and the hook then
# fails if all who could write to it have died.
_WAIT = 'exec 3<>"$1" <"$1" 3>&-; read -r _'


def with_hook(spec: dict[str, Any], folder: SandboxFolder) -> dict[str, Any]:
    """Return a spec with which runsc waits for `release`, before it looks at its checkpoint."""
    hook = {"path": "/bin/sh", "args": ["sh", "-ec", _WAIT, "sh", str(folder.stdin)]}
    return spec | {"hooks": {"prestart": [hook]}}


class Spare(NamedTuple):
    """A waiting runsc, and what it was started for."""

    sandbox: RunscSandbox
    folder: SandboxFolder
    metadata: SandboxMetadata

    def fits(self, wanted: SandboxMetadata) -> bool:
        """Return whether it is alive, and as a new runsc for this sandbox would be."""
        is_alive = self.sandbox.launcher is not None and self.sandbox.launcher.poll() is None
        return is_alive and (self.metadata.origin, self.metadata.caps) == (wanted.origin, wanted.caps)

    def release(self, checkpoint: Path) -> None:
        """Have it restore a checkpoint. Blocking."""
        self.sandbox.start_cpu_burst()
        self.folder.checkpoint_link.symlink_to(checkpoint)
        stdin = os.open(self.folder.stdin, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(stdin, b"\n")
        finally:
            os.close(stdin)
