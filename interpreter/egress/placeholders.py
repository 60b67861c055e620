"""What code holds in place of a secret, and the swap for the real thing."""

import base64
import binascii
import hmac
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from interpreter.common import limits
from interpreter.egress.request_record import Refusal
from interpreter.egress.scrubbing import Scrubber, spellings
from interpreter.egress.wire import Headers, without

_PREFIX = "cellblock_secret_"
_PLACEHOLDER = re.compile(rb"%b[0-9a-f]{32}" % _PREFIX.encode())
_BASIC = re.compile(rb"(basic +)([A-Za-z0-9+/]+=*)", re.IGNORECASE)
_HIDDEN = b"cellblock_hidden"


def placeholder(seed: str, name: str) -> str:
    """It has nothing of the value in it."""
    return _PREFIX + hmac.digest(seed.encode(), name.encode(), "sha256")[:16].hex()


class Swap:
    """For one request."""

    def __init__(self, seeds: Sequence[str], secrets: Mapping[str, bytes], allowed: Collection[str]) -> None:
        """`secrets` are its host's, and `allowed` those that it may carry. Its own seed is first."""
        self._seeds, self._secrets, self._allowed = seeds, secrets, allowed
        self._stand_ins = {
            spelling: placeholder(seeds[0], name).encode()
            for name, value in secrets.items()
            for spelling in spellings(value)
        }
        self._swaps = 0
        self.used: set[str] = set()
        self.was_withheld = False
        """A placeholder went out as it was."""

    @cached_property
    def _names(self) -> dict[bytes, str]:
        return {placeholder(seed, name).encode(): name for name in self._allowed for seed in self._seeds}

    def _value_for(self, match: re.Match[bytes]) -> bytes:
        if (name := self._names.get(match[0])) is None:
            self.was_withheld = True
            return match[0]
        self._swaps += 1
        if self._swaps > limits.MAX_SECRETS:
            raise Refusal(f"it has over {limits.MAX_SECRETS} placeholders", 400)
        self.used.add(name)
        return self._secrets[name]

    def _swap(self, value: bytes) -> bytes:
        if not (basic := _BASIC.fullmatch(value)):
            return _PLACEHOLDER.sub(self._value_for, value)
        try:
            plain = base64.b64decode(basic[2])
        except binascii.Error:
            return value
        if (swapped := _PLACEHOLDER.sub(self._value_for, plain)) == plain:
            return value
        self._stand_ins[encoded := base64.b64encode(swapped)] = basic[2]
        return basic[1] + encoded

    def apply(self, headers: Headers, login: bytes | None) -> Headers:
        """`login` is a package index's `user:password`."""
        headers = [(name, self._swap(value)) for name, value in headers]
        if login:
            self._stand_ins |= dict.fromkeys(spellings(login), _HIDDEN)
            headers = [
                *without(headers, b"authorization"),
                (b"Authorization", b"Basic " + base64.b64encode(login)),
            ]
        if not self._stand_ins:
            return headers
        # A reply in ranges could give a secret away a byte at a time.
        headers = without(headers, b"range", b"if-range", b"request-range", b"accept-encoding")
        return [*headers, (b"Accept-Encoding", b"identity")]

    def scrubber(self) -> Scrubber | None:
        """Whether or not this request used a secret: the host may remember an earlier one."""
        return Scrubber(self._stand_ins) if self._stand_ins else None
