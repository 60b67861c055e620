"""A runsc with nothing of Cellblock's in it and no caps. What it takes is gVisor's floor."""

import json
import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

from interpreter.sandbox.images.library import ImageLibrary
from interpreter.sandbox.runsc import binary, launch
from tests.support.server import ASSETS

# Runs each line of its input, which is code as JSON, and answers with a line.
_LOOP = """
import json, os, sys
names = {}
while line := sys.stdin.buffer.readline():
    exec(json.loads(line), names)
    os.write(1, b"done\\n")
"""
# As a template of the default image has.
PRELOAD = "import numpy.random, pandas, matplotlib.pyplot, scipy.stats"


def runsc():
    chosen = os.environ.get("CELLBLOCK_RUNSC_PATH")
    return binary.obtain(Path(chosen) if chosen else None, ASSETS / "runsc", print)


class BareSandbox:
    def __init__(self, peer, *subcommand):
        self._peer, self._id = peer, uuid.uuid4().hex
        self._runsc = launch.runsc_command(peer.runsc, peer.folder / "state", launch.FLAGS)
        command = [*self._runsc, *subcommand, f"--bundle={peer.folder}", self._id]
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pipesize=1 << 20,
        )

    def send(self, code):
        self.process.stdin.write(json.dumps(code).encode() + b"\n")
        self.process.stdin.flush()

    def wait(self):
        assert self.process.stdout.readline() == b"done\n"

    def run(self, code):
        self.send(code)
        self.wait()

    def checkpoint(self):
        folder = Path(tempfile.mkdtemp(dir=self._peer.checkpoints))
        options = ["--leave-running", "--compression=none", f"--image-path={folder}"]
        subprocess.run([*self._runsc, "checkpoint", *options, self._id], check=True)
        return folder

    def close(self):
        self.process.communicate()


class BareRunsc:
    """Starts the default image's Python."""

    def __init__(self, folder):
        self.folder, self.runsc = folder, runsc().path
        self.checkpoints = folder / "checkpoints"
        self.checkpoints.mkdir()
        library = ImageLibrary(ASSETS / "images")
        env = ["PATH=/usr/bin", "OPENBLAS_NUM_THREADS=1", "HOME=/tmp", "MPLBACKEND=agg"]
        spec = {
            "ociVersion": "1.0.2",
            "root": {"path": str(library.root(library.ensure("default", print).digest)), "readonly": True},
            "process": {"args": ["python3", "-c", _LOOP], "cwd": "/tmp", "env": env, "user": {}},
            "mounts": [{"destination": "/tmp", "type": "tmpfs", "source": "tmpfs"}],
            "linux": {"namespaces": [{"type": kind} for kind in ("pid", "network", "ipc", "uts", "mount")]},
        }
        (folder / "config.json").write_text(json.dumps(spec))

    def start(self):
        return BareSandbox(self, "run")

    def restore(self, checkpoint):
        return BareSandbox(self, "restore", f"--image-path={checkpoint}")

    def remove_checkpoints(self, but=None):
        for checkpoint in {*self.checkpoints.iterdir()} - {but}:
            shutil.rmtree(checkpoint)


@contextmanager
def bare_runsc():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield BareRunsc(Path(folder))
