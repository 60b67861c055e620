"""Runs the command of a `!` line."""

import codecs
import os
import select
import subprocess
import sys

from .streams import InbandTextStream

_READ_SIZE = 64 * 1024
_EXIT_CHECK_S = 0.1


def run(command: str) -> int:
    """Run a shell command, and return its exit code.

    It writes straight to the kernel's pipes, unless `sys.stdout` has been replaced, as by `%%capture`. Then
    both of its streams go there, as in a stock kernel.
    """
    argv = ["/bin/bash", "-c", command]
    if isinstance(sys.stdout, InbandTextStream):
        return subprocess.call(argv, stdin=subprocess.DEVNULL)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with subprocess.Popen(
        argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout is not None
        while True:
            # A process that the command left in the background keeps the pipe open.
            has_exited = process.poll() is not None
            if select.select([process.stdout], [], [], 0 if has_exited else _EXIT_CHECK_S)[0]:
                if not (data := os.read(process.stdout.fileno(), _READ_SIZE)):
                    break
                print(decoder.decode(data), end="")
            if has_exited:
                break
    print(decoder.decode(b"", final=True), end="")
    return process.returncode
