"""PID 1 of a sandbox. It runs on one thread, as another user than the code that it watches, or see `root`.

It answers the host's calls, and writes all that happens to a journal that outlives the host. Limits and
stops are enforced here, so they hold while the server is down. It never runs or imports user code.
"""
