"""Python's own form of a traceback, for an interrupt.

IPython parses and colours the whole file of every frame. In a large library that takes seconds, and a kernel
that is not done within the grace period is killed.
"""

import traceback
from asyncio import CancelledError
from pathlib import Path

import IPython
from IPython.core.compilerop import CachingCompiler

_OWN_FOLDERS = (f"{Path(__file__).parents[1]}/", f"{Path(IPython.__file__).parent}/")


def is_ours(filename: str) -> bool:
    """Return whether a file is part of the kernel, so that its frames tell a user nothing."""
    return filename.startswith(_OWN_FOLDERS)


def _chain(error: BaseException | None) -> list[BaseException]:
    """List an exception, and those that were being handled when it was raised."""
    errors: list[BaseException] = []
    while error is not None and not any(error is known for known in errors):
        errors.append(error)
        error = error.__context__
    return errors


def is_too_slow_for_ipython(error: BaseException, cells: CachingCompiler) -> bool:
    """Return whether an interrupt led to this exception, and it passed through a library."""
    errors = _chain(error)
    files = (
        frame.f_code.co_filename for each in errors for frame, _ in traceback.walk_tb(each.__traceback__)
    )
    return any(isinstance(each, KeyboardInterrupt | CancelledError) for each in errors) and not all(
        cells.format_code_name(file) or is_ours(file) for file in files
    )


def plain(error: BaseException, cells: CachingCompiler) -> list[str]:
    """Format an exception as Python does, with cells named as IPython names them, and without our frames."""
    summary = traceback.TracebackException.from_exception(error)
    linked: traceback.TracebackException | None = summary
    while linked:
        linked.stack[:] = [frame for frame in linked.stack if not is_ours(frame.filename)]
        for frame in linked.stack:
            frame.filename = " ".join(cells.format_code_name(frame.filename) or [frame.filename])
        linked = linked.__cause__ or linked.__context__
    return [part.rstrip("\n") for part in summary.format()]
