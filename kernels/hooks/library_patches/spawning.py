"""Gives a process that `multiprocessing` spawns the functions and classes that cells have defined.

It would import them from the main script, and a kernel has none. `spawned_main` is the other end.
"""

import functools
import io
import runpy
import sys
from multiprocessing import spawn
from pathlib import Path
from typing import Any

_MAX_MB = 64
_OTHER_END = str(Path(__file__).with_name("spawned_main.py"))


class _BoundedFile(io.BytesIO):
    def __init__(self, room: int) -> None:
        super().__init__()
        self._room = room

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._room:
            raise ValueError(f"the variables that the cells' functions use hold over {_MAX_MB} MB")
        return super().write(data)


def _pickle(definition: object, namespace: dict[str, Any], room: int) -> bytes:
    """Pickle a definition with the variables that it uses, and its globals as a reference."""
    import cloudpickle

    file, shared_globals = _BoundedFile(room), dict[str, Any]()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> str | None:
            return "globals" if value is shared_globals else None

    pickler = Pickler(file)
    pickler.globals_ref[id(namespace)] = shared_globals
    pickler.dump(definition)
    return file.getvalue()


def _pack_definitions() -> dict[str, Any]:
    """Return the cells' definitions, pickled, and the reason for each that has to be left out."""
    namespace = vars(sys.modules["__main__"])
    pickles, left_out, room = {}, {}, _MAX_MB << 20
    for name, value in reversed(namespace.copy().items()):
        if callable(value) and getattr(value, "__module__", None) == "__main__":
            try:
                pickles[name] = _pickle(value, namespace, room)
                room -= len(pickles[name])
            except Exception as error:
                left_out[name] = f"{type(error).__name__}: {error}"
    return {"path": sys.path, "pickles": pickles, "left_out": left_out}


class _RunsOtherEnd:
    """An object whose unpickling, in the new process, fills that process's `__main__`."""

    def __init__(self) -> None:
        self._packed = _pack_definitions()

    def __reduce__(self) -> tuple[object, ...]:
        return runpy.run_path, (_OTHER_END, {"packed": self._packed})


def apply() -> None:
    get_preparation_data = spawn.get_preparation_data

    @functools.wraps(get_preparation_data)
    def with_definitions(name: str) -> dict[str, Any]:
        return {**get_preparation_data(name), "cell_definitions": _RunsOtherEnd()}

    spawn.get_preparation_data = with_definitions
