"""Runs a cell as a script in a new process, which leaves the kernel as it was. A batch may ask for that.

A fork of the kernel would keep all that a cell can do, but under gVisor it costs nearly as much as a new
sandbox.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def is_asked_for(request: dict[str, Any]) -> bool:
    return bool(request["metadata"].get("cellblock_script"))


def run(code: str) -> dict[str, Any] | None:
    """Run code with this process's stdin, stdout and stderr. Return an error unless it exits with 0."""
    # As in a cell, modules in the working folder can be imported.
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path.cwd())]))
    try:
        with tempfile.TemporaryDirectory(prefix=".script-", ignore_cleanup_errors=True) as folder:
            (script := Path(folder, "main.py")).write_text(code, encoding="utf-8")
            status = subprocess.call([sys.executable, script], env=os.environ | {"PYTHONPATH": path})
    except OSError as error:
        return _error("ScriptError", str(error), f"The script could not be started: {error}")
    finally:
        # The script shared these with the kernel, flags and all.
        for descriptor in (1, 2):
            os.set_blocking(descriptor, True)
    return _error("ExitStatus", str(status), f"Exit status {status}") if status else None


def _error(name: str, value: str, line: str) -> dict[str, Any]:
    return {"ename": name, "evalue": value, "traceback": [line]}
