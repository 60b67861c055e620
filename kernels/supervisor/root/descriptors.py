"""Keeping the supervisor's descriptors from the processes that it starts.

Until a child runs its program, it has all of them, and root could open them again through the child's /proc.
A socket cannot be opened that way, so they wait inside one.
"""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class PrivateDescriptors:
    """Descriptors that no child may have, together with the working folder."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self._working_folder = os.open(".", os.O_RDONLY)
        self._inheritable = {
            number: os.get_inheritable(number) for number in (*descriptors, self._working_folder)
        }
        self._placeholder = os.open(os.devnull, os.O_RDWR)
        self._sender, self._receiver = socket.socketpair()

    @contextmanager
    def withheld(self) -> Iterator[None]:
        """Have /dev/null in their place for the duration of the block. Never await inside it."""
        socket.send_fds(self._sender, [b"+"], list(self._inheritable))
        try:
            for number, inheritable in self._inheritable.items():
                os.dup2(self._placeholder, number, inheritable)
            os.chdir("/")
            yield
        finally:
            self._take_back()

    def _take_back(self) -> None:
        copies = socket.recv_fds(self._receiver, 1, len(self._inheritable))[1]
        for copy, (number, inheritable) in zip(copies, self._inheritable.items(), strict=True):
            os.dup2(copy, number, inheritable)
            os.close(copy)
        os.fchdir(self._working_folder)
