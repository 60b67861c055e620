"""The code that runs inside a sandbox. It imports nothing of the server, and uses relative imports only.

`link` is shared with the host. `supervisor` is PID 1 and needs only the standard library. `hooks` runs as the
user, inside the kernels' processes, so the supervisor trusts none of it.
"""
