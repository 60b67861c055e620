"""Runs JupyterLab in this process, with the extension on."""

import os

from jupyter_server.serverapp import ServerApp
from jupyterlab.labapp import LabApp

# Jupyter's own default is the server's port.
_PORT = 8890


def launch(session_id: str, first_folder: str | None, flags: list[str]) -> None:
    """Serve Lab on a session until it is stopped. The flags and Jupyter's files override the defaults."""
    os.environ.setdefault("JUPYTER_PORT", str(_PORT))
    # Jupyter refuses root because Lab gives a local shell, which this one does not.
    ServerApp.instance(jpserver_extensions={"jupyterlab": True, __package__: True}, allow_root=True)
    if first_folder and not any(flag.startswith("--LabApp.default_url") for flag in flags):
        flags = [*flags, f"--LabApp.default_url=/lab/tree/{first_folder}"]
    LabApp.launch_instance([*flags, f"--CellblockLab.session={session_id}"])
