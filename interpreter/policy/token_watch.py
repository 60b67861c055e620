"""Ends the requests and sockets whose token has ended, or whose user has lost one of their rights."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from interpreter.errors import RequestError
from interpreter.policy.roles import OPERATOR, PERMISSIONS, Principal


@dataclass(eq=False)
class _Watcher:
    principal: Principal
    on_invalid: Callable[[], object]
    timer: asyncio.TimerHandle | None = None


class TokenWatch:
    """The principals of all requests under way."""

    def __init__(self, principal_for: Callable[[str], Principal]) -> None:
        """`principal_for` says what a principal's `reference` stands for now."""
        self._principal_for = principal_for
        self._watchers: set[_Watcher] = set()

    @contextmanager
    def __call__(self, principal: Principal, on_invalid: Callable[[], object]) -> Iterator[None]:
        """Call `on_invalid` if the principal stops being valid during the `with` block."""
        if principal.token_id == OPERATOR.token_id:
            yield
            return
        self._principal_for(principal.reference)
        self._watchers.add(watcher := _Watcher(principal, on_invalid))
        try:
            self._set_timer(watcher, principal.expires_at)
            yield
        finally:
            self._watchers.remove(watcher)
            self._set_timer(watcher, None)

    def _set_timer(self, watcher: _Watcher, expires_at: float | None) -> None:
        if watcher.timer:
            watcher.timer.cancel()
        if expires_at is not None:
            wait_s = expires_at - time.time()
            watcher.timer = asyncio.get_running_loop().call_later(wait_s, self._expire, watcher)

    def _expire(self, watcher: _Watcher) -> None:
        """End a request, unless its user's issuer has vouched for them again. A JWT cannot be extended."""
        current, expires_at = self._current(watcher.principal), watcher.principal.expires_at or 0
        if current and not current.is_signed_in and (current.expires_at or 0) > max(expires_at, time.time()):
            self._set_timer(watcher, current.expires_at)
        else:
            watcher.on_invalid()

    def _current(self, principal: Principal) -> Principal | None:
        try:
            return self._principal_for(principal.reference)
        except RequestError:
            return None

    def has_lost_rights(self, principal: Principal) -> bool:
        current = self._current(principal)
        return current is None or any(principal.may(name) and not current.may(name) for name in PERMISSIONS)

    def end(self, is_affected: Callable[[Principal], bool], after_s: float = 0) -> None:
        """End the requests of the principals that `is_affected` picks."""
        for watcher in [watcher for watcher in self._watchers if is_affected(watcher.principal)]:
            if after_s:
                asyncio.get_running_loop().call_later(after_s, self._notify, watcher)
            else:
                self._notify(watcher)

    def _notify(self, watcher: _Watcher) -> None:
        if watcher in self._watchers:
            watcher.on_invalid()
