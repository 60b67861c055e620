"""Makes matplotlib's `show` display the figures, whichever backend the code has chosen."""

import functools
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.pylabtools import select_figure_formats
from IPython.display import display

from .import_hook import after_import

_INLINE = "module://matplotlib_inline.backend_inline"
_FILE_BACKENDS = ("agg", "cairo", "pdf", "pgf", "ps", "svg", "template")
_WINDOW_PREFIXES = ("gtk", "macosx", "qt", "tk", "webagg", "wx")
_NOTEBOOK_BACKENDS = ("nbagg", "notebook")


def _cannot_be_seen(backend: str) -> bool:
    shell: Any = get_ipython()
    return backend.startswith(_WINDOW_PREFIXES) or (shell.is_native and backend in _NOTEBOOK_BACKENDS)


def _display(figure: Any) -> None:
    shell: Any = get_ipython()
    # The inline backend sets this up, if it has ever been used.
    if not any(type(figure) in formatter for formatter in shell.display_formatter.formatters.values()):
        select_figure_formats(shell, {"png"})
    display(figure)


def _patch(pyplot: Any) -> None:
    switch_backend, show = pyplot.switch_backend, pyplot.show

    @functools.wraps(switch_backend)
    def switch_to_usable_backend(newbackend: object) -> None:
        if isinstance(newbackend, str) and _cannot_be_seen(newbackend.lower()):
            # It hooks itself into the shell only if it is the chosen one when it is imported.
            newbackend = pyplot.rcParams["backend"] = _INLINE
        switch_backend(newbackend)

    def writes_files_only() -> bool:
        return pyplot.get_backend().lower() in _FILE_BACKENDS

    def show_one(manager: Any) -> None:
        # The inline backend shows it when the cell ends.
        if writes_files_only():
            _display(manager.canvas.figure)

    @functools.wraps(show)
    def show_all(*args: Any, **kwargs: Any) -> Any:
        if not writes_files_only():
            return show(*args, **kwargs)
        for number in pyplot.get_fignums():
            _display(pyplot.figure(number))
        return pyplot.close("all")

    pyplot.switch_backend, pyplot.show = switch_to_usable_backend, show_all
    pyplot.FigureManagerBase.show = show_one


def apply() -> None:
    after_import("matplotlib.pyplot", _patch)
