"""A real HTTP proxy on loopback, as an operator might have."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from tests.support.stores import free_port

USER, PASSWORD = "cellblock", "pass-word-of-the-proxy"


@contextmanager
def tinyproxy(folder, *settings):
    """It wants `USER` and `PASSWORD`. `requests()` gives the method and target of each request so far."""
    assert shutil.which("tinyproxy"), "These tests need a proxy: apt-get install tinyproxy-bin"
    port = free_port()
    config, log = folder / f"tinyproxy-{port}.conf", folder / f"tinyproxy-{port}.log"
    lines = [f"Port {port}", "Listen 127.0.0.1", "LogLevel Connect", f'LogFile "{log}"', "Timeout 60"]
    config.write_text("\n".join([*lines, f"BasicAuth {USER} {PASSWORD}", *settings, ""]))

    def requests():
        found = (line.partition("): ")[2] for line in log.read_text().splitlines() if "Request (" in line)
        return [request.rpartition(" ")[0] for request in found]

    with subprocess.Popen(["tinyproxy", "-d", "-c", config]) as process:
        try:
            while True:
                assert process.poll() is None, "tinyproxy did not start"
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            place = f"127.0.0.1:{port}"
            yield SimpleNamespace(
                port=port, place=place, url=f"http://{USER}:{PASSWORD}@{place}", requests=requests
            )
        finally:
            process.kill()
