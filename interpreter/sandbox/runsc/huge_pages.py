"""Advice on the host's huge pages for shared memory, which is where gVisor keeps all of a sandbox's."""

from pathlib import Path

from interpreter.sandbox.runsc import binary

SETTING = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")


def advice(runsc: binary.Runsc, setting: Path = SETTING) -> str | None:
    """Return how to turn them on, if this runsc would use them and the host has them off."""
    if not (setting.exists() and "[never]" in setting.read_text()):
        return None
    if not binary.has_flag(runsc.path, "app-huge-pages"):
        return None
    return (
        "Sandboxes get no huge pages, so code that fills large arrays is slower than on the host. "
        f"To allow them, run as root: echo advise > {setting}"
    )
