"""Makes `inspect.getmodule` find a frame's module by its name.

It would resolve the path of every loaded module. After large imports, that holds up a traceback for seconds.
"""

import inspect
import sys
from types import FrameType, ModuleType


def apply() -> None:
    search = inspect.getmodule

    def getmodule(object: object, _filename: str | None = None) -> ModuleType | None:
        if not isinstance(object, FrameType):
            return search(object, _filename)
        module = sys.modules.get(object.f_globals.get("__name__", ""))
        return module if getattr(module, "__file__", None) == object.f_code.co_filename else None

    inspect.getmodule = getmodule
