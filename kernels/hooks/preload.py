"""Imports and exercises an image's libraries in a kernel that has no user yet."""

import ctypes
import gc
import importlib
import json
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython

from . import activity, randomness

_RECIPE = Path("/usr/share/cellblock/preload.json")


def _format_a_traceback(shell: Any) -> None:
    """The first one looks up every module's file: seconds, which an interrupt's grace may not have."""
    try:
        exec(compile("loads('')", "<warm-up>", "exec"), {"loads": json.loads})
    except ValueError as error:
        shell.InteractiveTB.structured_traceback(type(error), error, error.__traceback__)
    shell.InteractiveTB.tb = None


def run() -> None:
    recipe = json.loads(_RECIPE.read_bytes()) if _RECIPE.exists() else {}
    shell: Any = get_ipython()
    for module in recipe.get("modules", ()):
        importlib.import_module(module)
    exec(recipe.get("warm_up", ""), {"render": shell.display_formatter.format})
    _format_a_traceback(shell)
    shell.user_ns.pop("__warningregistry__", None)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    randomness.note_generators()
    activity.note_own_threads()
    # A collection would write to every object, and each saved session would then differ in all their pages.
    gc.freeze()
