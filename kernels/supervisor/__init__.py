"""PID 1 of a sandbox, which starts and watches the user's code. It runs on one thread.

It runs as another user than that code. Where code is root, the package `root` keeps the two apart instead.

It answers the host's calls, and writes all that happens to a journal that outlives the host. Limits and
stops are enforced here, so they hold while the server is down. It never runs or imports user code.
"""
