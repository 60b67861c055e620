"""Runs the cells of /tmp/cells.json on a stock ipykernel, and writes each one's messages to /tmp/stock.json.

It runs inside a sandbox, so that both kernels have the same Python and the same libraries.
"""

import json
from pathlib import Path

from jupyter_client.manager import start_new_kernel

# A thread forwards what child processes write, in its own time. This makes each cell wait for it.
WAIT_FOR_CHILD_OUTPUT = r"""
import sys

def _wait_for_child_output(streams=(sys.stdout, sys.stderr)):
    import os, threading

    for descriptor, stream in enumerate(streams, 1):
        seen, write = threading.Event(), stream.write

        def write_and_tell(text):
            write(text.replace("\x1f", ""))
            if "\x1f" in text:
                seen.set()

        stream.write = write_and_tell
        os.write(descriptor, b"\x1f")
        seen.wait()
        stream.write = write
        stream.flush()

get_ipython().events.register("post_execute", _wait_for_child_output)
"""

manager, client = start_new_kernel(startup_timeout=100)
by_request = {}


def keep(message):
    kept = {"type": message["msg_type"], "content": message["content"]}
    by_request.setdefault(message["parent_header"].get("msg_id"), []).append(kept)


def run(code, **options):
    print(code, flush=True)
    request = client.execute(code, stop_on_error=False, **options)
    while {"type": "status", "content": {"execution_state": "idle"}} not in by_request.get(request, []):
        keep(client.get_iopub_msg())
    while (reply := client.get_shell_msg())["parent_header"]["msg_id"] != request:
        pass
    keep(reply)
    return request


run(WAIT_FOR_CHILD_OUTPUT, silent=True)
requests = [run(code, allow_stdin=False) for code in json.loads(Path("/tmp/cells.json").read_text())]
Path("/tmp/stock.json").write_text(json.dumps([by_request[request] for request in requests], default=str))
manager.shutdown_kernel(now=True)
