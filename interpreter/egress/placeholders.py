"""Placeholders, which code holds in place of secrets, and their substitution in outbound requests."""

import base64
import binascii
import hmac
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from interpreter.common import limits
from interpreter.egress.http1 import Headers, without_headers
from interpreter.egress.reply_filter import ReplyFilter
from interpreter.egress.request_record import EgressError
from interpreter.egress.scrubbing import HIDDEN, encoded_forms

_PREFIX = "cellblock_secret_"
_PLACEHOLDER = re.compile(rb"%b[0-9a-f]{32}" % _PREFIX.encode())
_BASIC = re.compile(rb"(basic +)([A-Za-z0-9+/]+=*)", re.IGNORECASE)


def placeholder(seed: str, name: str) -> str:
    """Return the placeholder for a secret's name. It does not depend on the secret's value."""
    return _PREFIX + hmac.digest(seed.encode(), name.encode(), "sha256")[:16].hex()


def is_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(text.encode()))


def find_placeholders(target: bytes, headers: Headers) -> set[str]:
    """Return the placeholders in a request's URL and headers, also inside Basic authentication's base64."""
    texts = [target, *(value for _, value in headers)]
    for basic in filter(None, map(_BASIC.fullmatch, texts[1:])):
        with suppress(binascii.Error):
            texts.append(base64.b64decode(basic[2]))
    return {found.decode() for text in texts for found in _PLACEHOLDER.findall(text)}


class SecretSubstitution:
    """The replacement of placeholders in one request's headers, and of secrets in its response."""

    def __init__(self, seeds: Sequence[str], secrets: Mapping[str, bytes], allowed: Collection[str]) -> None:
        """Take the host's `secrets`, of which the request may carry those named in `allowed`.

        `seeds` has the session's own placeholder seed first, and then its ancestors'.
        """
        self._seeds, self._secrets, self._allowed = seeds, secrets, allowed
        self._replacements = {
            form: placeholder(seeds[0], name).encode()
            for name, value in secrets.items()
            for form in encoded_forms(value)
        }
        self._count = 0
        self.used: set[str] = set()
        self.was_withheld = False
        """Whether a placeholder went out unreplaced."""

    @cached_property
    def _names(self) -> dict[bytes, str]:
        return {placeholder(seed, name).encode(): name for name in self._allowed for seed in self._seeds}

    def _value_for(self, match: re.Match[bytes]) -> bytes:
        if (name := self._names.get(match[0])) is None:
            self.was_withheld = True
            return match[0]
        self._count += 1
        if self._count > limits.MAX_SECRETS:
            raise EgressError(f"it has over {limits.MAX_SECRETS} placeholders", 400)
        self.used.add(name)
        return self._secrets[name]

    def _substitute(self, value: bytes) -> bytes:
        """Replace the placeholders in a header's value, also inside Basic authentication's base64."""
        if not (basic := _BASIC.fullmatch(value)):
            return _PLACEHOLDER.sub(self._value_for, value)
        try:
            plain = base64.b64decode(basic[2])
        except binascii.Error:
            return value
        if (substituted := _PLACEHOLDER.sub(self._value_for, plain)) == plain:
            return value
        self._replacements[encoded := base64.b64encode(substituted)] = basic[2]
        return basic[1] + encoded

    def apply(self, headers: Headers, credentials: bytes | None) -> Headers:
        """Return the headers with secrets in place. `credentials` is a package index's `user:password`."""
        headers = [(name, self._substitute(value)) for name, value in headers]
        if credentials:
            self._replacements |= dict.fromkeys(encoded_forms(credentials), HIDDEN)
            headers = [
                *without_headers(headers, b"authorization"),
                (b"Authorization", b"Basic " + base64.b64encode(credentials)),
            ]
        return headers

    def hide_in(self, reply_filter: ReplyFilter) -> None:
        """Have a filter hide the host's secrets, used or not, as the host may remember an earlier request."""
        for form, replacement in self._replacements.items():
            reply_filter.hide([form], replacement)
