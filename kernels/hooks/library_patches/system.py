"""Makes `os.system` raise KeyboardInterrupt when its command is interrupted.

It ignores an interrupt while it waits, so a loop around it could never be stopped.
"""

import os
import signal
import threading


def apply() -> None:
    system = os.system

    def interruptible_system(command: str) -> int:
        status = system(command)
        was_interrupted = os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGINT
        if was_interrupted and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        return status

    os.system = interruptible_system  # type: ignore[assignment]
