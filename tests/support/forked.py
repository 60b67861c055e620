"""Runs the command in a fork of a process that has imported the server. That halves the cost of a start."""

import multiprocessing
import os
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "interpreter.cli", "interpreter.server.main"])


def _run(arguments, log_path, env, cwd):
    from interpreter.cli import main

    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    main()


class ForkedCommand:
    """As much of `Popen` as the tests need."""

    def __init__(self, arguments, log_path, env, cwd):
        self._process = _CONTEXT.Process(target=_run, args=(arguments, log_path, env, cwd), daemon=True)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, "the server did not stop"
        return self.poll()
