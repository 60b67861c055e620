"""Shows tqdm's notebook bars as text that is updated in place, to clients that have no widgets."""

import functools
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle

from .import_hook import after_import

_FORMAT = "{l_bar}{bar:20}{r_bar}"


class _TextBar:
    """The display in which one bar is shown."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, bar: Any, *, close: bool = False, check_delay: bool = True, **_: object) -> None:
        fields = bar.format_dict | {"ascii": False, "ncols": None}
        fields["bar_format"] = fields["bar_format"] or (_FORMAT if bar.total else None)
        bundle = {"text/plain": "" if close else bar.format_meter(**fields)}
        if self._handle:
            self._handle.update(bundle, raw=True)
        elif not close and (check_delay or bar.delay <= 0):
            self._handle = DisplayHandle()
            self._handle.display(bundle, raw=True)


def _patch(notebook: Any) -> None:
    bar_class = notebook.tqdm_notebook
    init, show_widget = bar_class.__init__, bar_class.display

    @functools.wraps(init)
    def init_for_client(bar: Any, *args: Any, **kwargs: Any) -> None:
        shell: Any = get_ipython()
        if shell.is_native and kwargs.get("display", True):
            bar._text_bar, kwargs["display"] = _TextBar(), False
        init(bar, *args, **kwargs)

    @functools.wraps(show_widget)
    def show(bar: Any, *args: Any, **kwargs: Any) -> Any:
        return bar._text_bar.show(bar, **kwargs) if bar._text_bar else show_widget(bar, *args, **kwargs)

    bar_class._text_bar, bar_class.__init__, bar_class.display = None, init_for_client, show


def apply() -> None:
    after_import("tqdm.notebook", _patch)
