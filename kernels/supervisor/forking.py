"""The settings of the supervisor's forks, which `main` changes in a sandbox with root."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

withholding_descriptors: Callable[[], AbstractContextManager[None]] = nullcontext
"""Keeps the link from a child. Fork only inside this."""
init_pid: int | None = None
"""The init of the children's PID namespace, if they have their own. No fork works once it is gone."""
