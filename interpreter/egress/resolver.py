"""DNS lookups, in threads that projects share by turns."""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from weakref import WeakValueDictionary

from interpreter.common import limits
from interpreter.common.turns import Turns
from interpreter.egress.request_record import EgressError
from interpreter.errors import RequestError, TooMany
from interpreter.policy.addresses import Address, Host, parse_address


def _ask_the_system(name: str) -> list[str]:
    return [str(entry[4][0]) for entry in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]


def _refusal(_: float) -> RequestError:
    return TooMany("too_many_lookups", "earlier lookups are still unanswered")


class Resolver:
    """The proxy's resolver. `look_up` blocks, and returns a name's addresses or raises `OSError`.

    A lookup cannot be stopped, so it counts against its project until it ends, whoever still waits for it.
    """

    def __init__(self, look_up: Callable[[str], list[str]] = _ask_the_system) -> None:
        self._look_up = look_up
        self._threads = Turns(limits.SHARED_LOOKUPS, ceiling=limits.MAX_LOOKUPS, refusal=_refusal)
        self._shares: WeakValueDictionary[str, Turns] = WeakValueDictionary()
        self._under_way: dict[tuple[str, str], asyncio.Task[list[str] | EgressError]] = {}

    async def resolve(self, project_id: str, host: Host) -> list[Address]:
        """Return a host's addresses, or raise `EgressError`.

        A project's requests for one name share a lookup, so that one dead name cannot use up its threads.
        """
        if not isinstance(host, str):
            return [host]
        if (lookup := self._under_way.get(key := (project_id, host))) is None:
            lookup = self._under_way[key] = asyncio.create_task(self._look_up_in_turn(project_id, host))
            lookup.add_done_callback(lambda _: self._under_way.pop(key))
        if not (await asyncio.wait([lookup], timeout=limits.LOOKUP_TIMEOUT_S))[0]:
            raise EgressError(f"its name could not be resolved in {limits.LOOKUP_TIMEOUT_S} s", 502)
        if isinstance(found := lookup.result(), EgressError):
            raise EgressError(str(found), found.status)
        return list(dict.fromkeys(map(parse_address, found)))

    async def _look_up_in_turn(self, project_id: str, name: str) -> list[str] | EgressError:
        """Return a failure rather than raise it, as no one may be waiting any more."""
        most, wait_s = limits.MAX_PROJECT_LOOKUPS, limits.LOOKUP_TIMEOUT_S / 2
        share = self._shares.setdefault(project_id, Turns(most, ceiling=most, refusal=_refusal))
        try:
            async with share.slot(project_id, wait_s), self._threads.slot(project_id, wait_s):
                return await asyncio.wrap_future(self._start_thread(name))
        except TooMany as refusal:
            return EgressError(f"its name could not be looked up, as {refusal.message}", 502)
        except (OSError, UnicodeError):
            return EgressError("its name could not be resolved", 502)

    def _start_thread(self, name: str) -> Future[list[str]]:
        outcome: Future[list[str]] = Future()

        def look_up() -> None:
            try:
                outcome.set_result(self._look_up(name))
            except Exception as error:
                outcome.set_exception(error)

        outcome.set_running_or_notify_cancel()
        # Not a pool's thread, for which the server's exit would wait.
        threading.Thread(target=look_up, name="lookup", daemon=True).start()
        return outcome
