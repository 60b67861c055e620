"""gVisor's own trace of a sandbox, which the Sentry sends to a collector process on the host.

The collector lives in the sandbox's cgroup and outlasts the server, so a flood costs only the sandbox that
makes it, and a restart loses nothing. The Sentry waits for the collector rather than drop a point.
`client.py` is the server's side. The other modules run in the collector, and must be quick to import.
"""
