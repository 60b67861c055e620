"""A warm `1+1` over Jupyter's WebSocket: Cellblock against Jupyter Kernel Gateway, which has no sandbox."""

import json
import tempfile
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from websockets.sync.client import connect

from benchmarks.comparison import compare
from tests.support.jupyter import Exchange, cell, request
from tests.support.peers import KERNEL_GATEWAY, peer
from tests.support.server import TOKEN, Server


def kernel_of(server, stack):
    with urllib.request.urlopen(f"{server.url}/api/kernels?token={TOKEN}", b"{}") as response:
        url = f"ws{server.url.removeprefix('http')}/api/kernels/{json.load(response)['id']}/channels"
    socket = stack.enter_context(connect(f"{url}?token={TOKEN}"))

    def run():
        """Until both the reply and `idle` have come."""
        sent, exchange = request("execute_request", cell("1+1")), Exchange()
        socket.send(json.dumps(sent))
        while not (exchange.is_idle and exchange.of("execute_reply")):
            message = json.loads(socket.recv())
            if message["parent_header"].get("msg_id") == sent["header"]["msg_id"]:
                exchange.append(message)
        return exchange.value

    return run


def main():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = {"Cellblock": Server(folder), "Kernel Gateway": peer(KERNEL_GATEWAY, folder)}
        compare(
            {name: kernel_of(stack.enter_context(server), stack) for name, server in servers.items()}, 0.35
        )


if __name__ == "__main__":
    main()
