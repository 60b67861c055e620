"""Node.js for the tests: install a folder's npm packages, and run its scripts."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

from interpreter.sandbox import host_tools


def install(folder):
    """Install the packages that a folder's lock file pins, once for all workers, and return the folder."""
    folder = Path(folder)
    wanted = hashlib.sha256((folder / "package-lock.json").read_bytes()).hexdigest()
    stamp = folder / "node_modules/.installed"
    with host_tools.locked_scratch(folder / ".install", lambda message: None):
        if not stamp.exists() or stamp.read_text() != wanted:
            command = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
            host_tools.run(f"install the packages of {folder.name}", command, cwd=folder)
            stamp.write_text(wanted)
    return folder


def run(script, *arguments, timeout_s=100, **environment):
    """Run a script with Node.js, and return the JSON on the last line of its output."""
    done = subprocess.run(
        ["node", script, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    for lock in sorted(Path(__file__).parents[1].glob("*/*/package-lock.json")):
        install(lock.parent)
