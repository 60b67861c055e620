"""Carries TCP from the host's loopback into another process's network, with no route or firewall rule.

Run it as `relay.py PID HOST PORT`. It prints the port on which it listens.
"""

import ctypes
import os
import socket
import sys
import threading
from contextlib import suppress

CLONE_NEWNET = 0x40000000


def enter_network_of(pid):
    with open(f"/proc/{pid}/ns/net") as namespace:  # noqa: PTH123
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def copy(source, sink):
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        while data := source.recv(1 << 18):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def carry(client, address):
    with client, suppress(OSError), socket.create_connection(address) as server:
        answers = threading.Thread(target=copy, args=(server, client), daemon=True)
        answers.start()
        copy(client, server)
        answers.join()


def main(pid, host, port):
    # A socket stays in the network in which it was made.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        enter_network_of(pid)
        print(listener.getsockname()[1], flush=True)
        while True:
            threading.Thread(target=carry, args=(listener.accept()[0], (host, port)), daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
