"""A pod's command, which reads the guest code from stdin. Arguments: its size, a timeout, and a config."""

import marshal
import os
import signal
import sys
import zlib

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("It was stopped as it started."))
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("No server sent it the supervisor."))
    signal.alarm(int(sys.argv[2]))
    packed = b""
    while missing := int(sys.argv[1]) - len(packed):
        packed += os.read(0, missing) or sys.exit("Its stdin was closed.")
    signal.alarm(0)
    files = marshal.loads(zlib.decompress(packed))
    exec(files["pod/confine.py"], module := {"__name__": "confine"})
    module["main"](files, sys.argv[3])  # type: ignore[operator]
