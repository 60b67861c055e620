"""How many starts, saves and loads may go on at once on this host."""

import os

from interpreter.common.turns import Turns
from interpreter.errors import Unavailable

CORES = len(os.sched_getaffinity(0))
MOST_AT_ONCE = 4 * CORES
LONGEST_WAIT_S = 120


def host_turns(doing: str, slots: int = CORES) -> Turns:
    """Make the slots for one kind of work. A project that has none gets one at once, up to a ceiling."""

    def refusal(waited_s: float) -> Unavailable:
        message = f"Too many sessions are {doing}: its turn did not come in {waited_s:g} s. Try again."
        return Unavailable("server_busy", message, retry_after_s=5)

    return Turns(slots, ceiling=MOST_AT_ONCE, refusal=refusal)
