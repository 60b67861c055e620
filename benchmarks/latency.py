"""A warm `1+1`: Cellblock over HTTP against a bare ipykernel through jupyter-client, turn and turn about."""

import http.client
import json
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from jupyter_client.manager import start_new_kernel

from tests.support.server import TOKEN, Server

TARGET = 2.5
ROUNDS, WARM_UP = 10, 50
PACINGS = {"back to back": (0, 100), "50 ms apart": (0.05, 20)}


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


def timed_ms(run, pause_s):
    time.sleep(pause_s)
    started = time.perf_counter()
    result = run()
    elapsed = time.perf_counter() - started
    assert result == "2", result
    return elapsed * 1000


def main():
    with ExitStack() as stack:
        peers = {"Cellblock": cellblock(stack), "ipykernel": bare_ipykernel(stack)}
        for run in peers.values():
            for _ in range(WARM_UP):
                run()
        print(
            "| Pacing | Cellblock p50 | p95 | Bare ipykernel p50 | p95 | Ratio of p50 |\n" + "|---" * 6 + "|"
        )
        for pacing, (pause_s, cells) in PACINGS.items():
            times = {name: [] for name in peers}
            for _ in range(ROUNDS):
                for name, run in peers.items():
                    times[name] += [timed_ms(run, pause_s) for _ in range(cells)]
            ours, theirs = (statistics.quantiles(sample, n=20) for sample in times.values())
            figures = " | ".join(f"{value:.1f} ms" for value in (ours[9], ours[18], theirs[9], theirs[18]))
            print(f"| {pacing} | {figures} | {ours[9] / theirs[9]:.2f}x |")
        print(f"\nThe target is at most {TARGET}x.")


if __name__ == "__main__":
    main()
