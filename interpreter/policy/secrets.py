"""Projects' secrets, encrypted with a key for each organisation, which the server's own key encrypts."""

import base64
import json
import logging
import os
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import BaseModel

from interpreter.common import limits
from interpreter.errors import Invalid, NotFound, TooMany, Unavailable
from interpreter.models import admin as admin_models
from interpreter.models.admin import SecretRequest
from interpreter.policy.destinations import Destination, Place
from interpreter.policy.ledger import Ledger
from interpreter.policy.roles import Principal
from interpreter.store import chain
from interpreter.store.keys import KeyMissing, Keyring
from interpreter.store.registry import Key

logger = logging.getLogger(__name__)
_NONCE_BYTES = 12
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_SANDBOX_OWN = re.compile(
    r"PATH|HOME|USER|SHELL|LANG|TMPDIR|IFS|(PYTHON|LD_|PIP_|XDG_|BASH).*|(?i:(HTTPS?|NO)_PROXY)"
    r"|.*(_CA_BUNDLE|_CERT_FILE|_CAINFO|_CA_CERTS)"
)


def _encrypt(key: bytes, plain: bytes, *context: object) -> str:
    nonce = os.urandom(_NONCE_BYTES)
    return base64.b64encode(nonce + AESGCM(key).encrypt(nonce, plain, json.dumps(context).encode())).decode()


def _decrypt(key: bytes, sealed: str, *context: object) -> bytes:
    data = base64.b64decode(sealed)
    return AESGCM(key).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], json.dumps(context).encode())


class _Organisation(BaseModel):
    format: Literal[1] = 1
    name: str
    server_key_id: str
    sealed_key: str


class _Stored(admin_models.Secret):
    format: Literal[1] = 1
    org: str
    project_id: str
    sealed_value: str

    @property
    def key(self) -> Key:
        return "secret", f"{self.project_id}/{self.name}"

    @property
    def context(self) -> tuple[object, ...]:
        """Sealed with the value, so that editing a row cannot send it elsewhere."""
        return self.project_id, self.name, self.hosts


@dataclass(frozen=True)
class Secret:
    stored: _Stored

    @property
    def name(self) -> str:
        return self.stored.name

    @cached_property
    def _places(self) -> list[Place]:
        return list(map(Place.parse, self.stored.hosts))

    def is_about(self, to: Destination) -> bool:
        """Whether a reply from there could hold it."""
        return any(place.may_hold(to) for place in self._places)

    def is_for(self, to: Destination) -> bool:
        return any(place.surely_holds(to) for place in self._places)

    def view(self) -> admin_models.Secret:
        return admin_models.Secret.model_validate(self.stored.model_dump())


def _check(name: str, request: SecretRequest) -> str:
    """Gives the value, without the line end or the spaces that it may have been pasted with."""
    if not _NAME.fullmatch(name):
        raise Invalid(
            "invalid_request", "A secret's name is that of an environment variable, such as API_KEY."
        )
    if _SANDBOX_OWN.fullmatch(name):
        raise Invalid(
            "invalid_request", f"The sandbox needs the variable {name} itself. Choose another name."
        )
    value = request.value.removeprefix("\ufeff").strip()
    if len(value) < limits.MIN_SECRET_CHARS or not (value.isascii() and value.isprintable()):
        message = (
            f"value: a header takes one line of ASCII, with {limits.MIN_SECRET_CHARS} or more characters."
        )
        raise Invalid("invalid_request", message)
    for number, host in enumerate(request.hosts):
        try:
            if (place := Place.parse(host)).path or place.host == "*":
                raise ValueError("name a host, such as api.example.com, with no path")
        except ValueError as error:
            raise Invalid("invalid_request", f"hosts[{number}]: {error}.") from None
    return value


class Secrets:
    def __init__(self, ledger: Ledger, keyring: Keyring) -> None:
        self._ledger, self._keyring = ledger, keyring
        self._organisations: dict[str, _Organisation] = {}
        self._by_project: dict[str, dict[str, Secret]] = {}

    async def load(self) -> None:
        self._organisations = {org.name: org for org in await self._ledger.load("org", _Organisation)}
        for stored in await self._ledger.load("secret", _Stored):
            self._add(stored)
        for org in list(self._organisations.values()):
            if org.server_key_id != self._keyring.current.id.hex():
                await self._move_to_current_key(org.name)

    async def _move_to_current_key(self, org: str) -> None:
        try:
            await self._store_key(org, self._key_of(org))
        except Unavailable:
            logger.warning(
                "an organisation's secrets cannot be read, as a key is missing", extra={"org": org}
            )

    async def _store_key(self, name: str, key: bytes) -> None:
        current = self._keyring.current
        org = _Organisation(
            name=name, server_key_id=current.id.hex(), sealed_key=_encrypt(current.secret, key, name)
        )
        await self._ledger.change({("org", name): org}, then=lambda: self._organisations.update({name: org}))

    def _key_of(self, name: str) -> bytes:
        org = self._organisations[name]
        try:
            return _decrypt(self._keyring.find(bytes.fromhex(org.server_key_id)).secret, org.sealed_key, name)
        except (KeyMissing, InvalidTag):
            raise _unreadable() from None

    def _add(self, stored: _Stored) -> None:
        self._by_project.setdefault(stored.project_id, {})[stored.name] = Secret(stored)

    def of(self, project_id: str) -> list[Secret]:
        return list(self._by_project.get(project_id, {}).values())

    def forget(self, project_id: str) -> None:
        self._by_project.pop(project_id, None)

    def value(self, secret: Secret) -> bytes:
        stored = secret.stored
        try:
            return _decrypt(self._key_of(stored.org), stored.sealed_value, *stored.context)
        except InvalidTag:
            raise _unreadable() from None

    async def put(
        self, principal: Principal, project: admin_models.Project, name: str, request: SecretRequest
    ) -> admin_models.Secret:
        value, org = _check(name, request), project.org
        async with self._ledger.turn:
            if sum(secret.name != name for secret in self.of(project.id)) >= limits.MAX_SECRETS:
                raise TooMany("too_many_secrets", f"A project may have {limits.MAX_SECRETS}. Delete some.")
            # With no secret left, a key that was lost is no loss.
            if not any(s.stored.org == org for own in self._by_project.values() for s in own.values()):
                await self._store_key(org, AESGCM.generate_key(256))
            stored = _Stored(
                name=name,
                hosts=[host.strip() for host in request.hosts],
                updated_at=datetime.now(UTC),
                org=org,
                project_id=project.id,
                sealed_value="",
            )
            stored.sealed_value = _encrypt(self._key_of(org), value.encode(), *stored.context)
            act = chain.entry("secret_set", project.id, actor=principal.actor, name=name, hosts=stored.hosts)
            await self._ledger.change({stored.key: stored}, act, then=lambda: self._add(stored))
        return Secret(stored).view()

    async def delete(self, principal: Principal, project_id: str, name: str) -> None:
        async with self._ledger.turn:
            own = self._by_project.get(project_id, {})
            if name not in own:
                raise NotFound("secret_not_found", f"The project has no secret {name[:128]!r}. List them.")
            act = chain.entry("secret_deleted", project_id, actor=principal.actor, name=name)
            await self._ledger.change({own[name].stored.key: None}, act, then=lambda: own.pop(name))


def _unreadable() -> Unavailable:
    message = (
        "The organisation's secrets cannot be decrypted. "
        "Put the server's old key back in keys_dir, or delete them all and set them again."
    )
    return Unavailable("secrets_unreadable", message)
