"""The warm-up of a kernel that has no user yet: importing and exercising the image's libraries."""

import gc
import importlib
import json
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython

from .. import heap
from . import activity, randomness

_PRELOAD_FILE = Path("/usr/share/cellblock/preload.json")
_PLENTY_MB = 1024
"""From this limit on, memory is traded for speed."""


def _warm_up_tracebacks(shell: Any) -> None:
    """Format one traceback, to fill IPython's caches.

    The first one looks up every module's file. That takes seconds, which an interrupt's grace period may not
    have.
    """
    try:
        exec(compile("loads('')", "<warm-up>", "exec"), {"loads": json.loads})
    except ValueError as error:
        shell.InteractiveTB.structured_traceback(type(error), error, error.__traceback__)
    shell.InteractiveTB.tb = None


def run(memory_mb: int) -> None:
    """Import the recipe's modules, run its warm-up code, and make the heap ready to be a template."""
    recipe = json.loads(_PRELOAD_FILE.read_bytes()) if _PRELOAD_FILE.exists() else {}
    shell: Any = get_ipython()
    has_plenty = memory_mb >= _PLENTY_MB
    for module in recipe.get("modules", ()):
        importlib.import_module(module)
    exec(
        recipe.get("warm_up", ""),
        {"render": shell.display_formatter.format, "has_plenty_of_memory": has_plenty},
    )
    _warm_up_tracebacks(shell)
    shell.user_ns.pop("__warningregistry__", None)
    gc.collect()
    heap.give_back()
    if has_plenty:
        # For the temporary arrays of numpy and pandas. glibc reuses no block above 32 MB by itself either.
        heap.reuse_blocks(largest_mb=32, keep_free_mb=128)
    randomness.record_library_generators()
    activity.record_kernel_threads()
    # A collection would write to every object, and each saved session would then differ in all their pages.
    gc.freeze()
