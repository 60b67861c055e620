"""Runs in a process that `multiprocessing` has spawned, and puts the cells' definitions in its `__main__`.

`spawning` runs this file by its path, with what it has packed as a global.
"""

import io
import pickle
import sys
from typing import Any

packed: dict[str, Any]


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, _: object) -> dict[str, Any]:
        return vars(sys.modules["__main__"])


def _define(path: list[str], pickles: dict[str, bytes], left_out: dict[str, str]) -> None:
    def explain_absence(name: str) -> None:
        if name not in left_out:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        # pickle would replace an AttributeError with its own.
        raise RuntimeError(
            f"{name!r} could not be sent to a spawned process ({left_out[name]}). "
            "Pass what it needs as arguments, or put it in a .py file and import it."
        )

    sys.path[:] = path
    namespace = vars(sys.modules["__main__"])
    for name, pickled in pickles.items():
        try:
            namespace[name] = _Unpickler(io.BytesIO(pickled)).load()
        except Exception as error:
            left_out[name] = f"{type(error).__name__}: {error}"
    namespace["__getattr__"] = explain_absence


if "packed" in globals():
    _define(**packed)  # noqa: F821
