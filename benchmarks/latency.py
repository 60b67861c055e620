"""A warm `1+1`: Cellblock over HTTP against a bare ipykernel through jupyter-client."""

import http.client
import json
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from jupyter_client.manager import start_new_kernel

from benchmarks.comparison import compare
from tests.support.server import TOKEN, Server


def cellblock(stack):
    server = stack.enter_context(Server(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
    connection = http.client.HTTPConnection("127.0.0.1", server.port)

    def post(path, body):
        connection.request("POST", path, json.dumps(body).encode(), {"Authorization": f"Bearer {TOKEN}"})
        return json.load(connection.getresponse())

    path = f"/v1/sessions/{post('/v1/sessions', {})['id']}/executions"
    return lambda: post(path, {"code": "1+1"})["outputs"][-1]["data"]["text/plain"]


def bare_ipykernel(stack):
    manager, client = start_new_kernel(stderr=subprocess.DEVNULL)
    stack.callback(manager.shutdown_kernel, now=True)
    stack.callback(client.stop_channels)

    def run():
        messages = []
        client.execute_interactive("1+1", output_hook=messages.append)
        return next(m["content"]["data"]["text/plain"] for m in messages if m["msg_type"] == "execute_result")

    return run


def main():
    with ExitStack() as stack:
        compare({"Cellblock": cellblock(stack), "Bare ipykernel": bare_ipykernel(stack)}, 2.5)


if __name__ == "__main__":
    main()
