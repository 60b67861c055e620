"""Projects' secrets, encrypted with a key for each organisation, which the server's own key encrypts."""

import base64
import json
import logging
import os
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import ClassVar, Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import BaseModel

from interpreter.common import limits
from interpreter.errors import Invalid, NotFound, TooMany, Unavailable
from interpreter.models import admin as admin_models
from interpreter.models.admin import SecretRequest
from interpreter.policy.audited_store import AuditedStore
from interpreter.policy.aws_secrets import AwsAccess, validated_access
from interpreter.policy.destinations import Destination, UrlPattern
from interpreter.policy.roles import Principal
from interpreter.store import audit_chain
from interpreter.store.keys import KeyMissing, Keyring
from interpreter.store.registry import DocumentKey

logger = logging.getLogger(__name__)
_NONCE_BYTES = 12
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_RESERVED_NAMES = re.compile(
    r"PATH|HOME|USER|SHELL|LANG|TMPDIR|IFS|(PYTHON|LD_|PIP_|XDG_|BASH).*|(?i:(HTTPS?|NO)_PROXY)"
    r"|.*(_CA_BUNDLE|_CERT_FILE|_CAINFO|_CA_CERTS)"
)


def _encrypt(key: bytes, plain: bytes, *associated_data: object) -> str:
    nonce = os.urandom(_NONCE_BYTES)
    return base64.b64encode(
        nonce + AESGCM(key).encrypt(nonce, plain, json.dumps(associated_data).encode())
    ).decode()


def _decrypt(key: bytes, sealed: str, *associated_data: object) -> bytes:
    data = base64.b64decode(sealed)
    return AESGCM(key).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], json.dumps(associated_data).encode())


class _StoredOrganisation(BaseModel):
    """An organisation's key as the database holds it, encrypted with the server's key."""

    format: Literal[1] = 1
    name: str
    server_key_id: str
    sealed_key: str


class _StoredSecret(BaseModel):
    """A secret as the database holds it, encrypted with its organisation's key."""

    KIND: ClassVar[str] = "secret"

    format: Literal[1] = 1
    name: str
    hosts: list[str]
    updated_at: datetime
    org: str
    project_id: str
    sealed_value: str

    @property
    def key(self) -> DocumentKey:
        return self.KIND, f"{self.project_id}/{self.name}"

    @property
    def associated_data(self) -> tuple[object, ...]:
        """The fields authenticated with the value, so that editing a row cannot send it elsewhere."""
        return self.project_id, self.name, self.hosts


class _StoredAwsSecret(_StoredSecret):
    """An AWS secret. It is another kind of document, which a release that knows no such secrets never reads.

    Its `org` names a key of its own too, as such a release replaces a key for which it sees no secrets.
    """

    KIND: ClassVar[str] = "aws_secret"

    access: AwsAccess

    @property
    def associated_data(self) -> tuple[object, ...]:
        return *super().associated_data, self.KIND, self.access.model_dump(exclude_none=True)


@dataclass(frozen=True)
class Secret:
    """A secret's name and host patterns. `Secrets.value` decrypts it."""

    stored: _StoredSecret

    @property
    def name(self) -> str:
        return self.stored.name

    @cached_property
    def patterns(self) -> list[UrlPattern]:
        return list(map(UrlPattern.parse, self.stored.hosts))

    def may_be_known_to(self, to: Destination) -> bool:
        """Return whether a response from a destination could hold the secret."""
        return any(pattern.matches_loosely(to) for pattern in self.patterns)

    def may_be_sent_to(self, to: Destination) -> bool:
        """Return whether a destination is certainly one of the secret's hosts."""
        return any(pattern.matches_strictly(to) for pattern in self.patterns)

    def view(self) -> admin_models.Secret:
        """Return the secret as the API shows it, without its value."""
        return admin_models.Secret.model_validate(self.stored.model_dump())


@dataclass(frozen=True)
class AwsSecret(Secret):
    """A key that the proxy signs requests with, and never sends. Only `Secrets.aws_key` decrypts it."""

    stored: _StoredAwsSecret

    @property
    def access(self) -> AwsAccess:
        return self.stored.access

    def view(self) -> admin_models.Secret:
        return super().view().model_copy(update={"kind": "aws", **self.access.model_dump()})


def _validated_value(name: str, request: SecretRequest) -> str:
    """Check a new secret, and return its value without the line end or spaces that it was pasted with."""
    if not _NAME.fullmatch(name):
        raise Invalid(
            "invalid_request", "A secret's name is that of an environment variable, such as API_KEY."
        )
    if _RESERVED_NAMES.fullmatch(name):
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
            if (pattern := UrlPattern.parse(host)).path or pattern.host == "*":
                raise ValueError("name a host, such as api.example.com, with no path")
        except ValueError as error:
            raise Invalid("invalid_request", f"hosts[{number}]: {error}.") from None
    return value


class Secrets:
    """All projects' secrets, held encrypted in memory and stored on each change."""

    def __init__(self, store: AuditedStore, keyring: Keyring) -> None:
        self._store, self._keyring = store, keyring
        self._organisations: dict[str, _StoredOrganisation] = {}
        self._by_project: dict[str, dict[DocumentKey, Secret]] = {}

    async def load(self) -> None:
        """Load the secrets, and encrypt each organisation's key anew if the server's key has changed."""
        await self._store.watch("org", _StoredOrganisation, self._apply_organisations)
        for model in (_StoredSecret, _StoredAwsSecret):
            await self._store.watch(model.KIND, model, partial(self._apply, model.KIND))
        for org in list(self._organisations.values()):
            if org.server_key_id != self._keyring.current.id.hex():
                await self._reencrypt_with_current_key(org.name)

    def _apply_organisations(self, changed: list[_StoredOrganisation], _: list[str]) -> None:
        self._organisations.update({org.name: org for org in changed})

    def _apply(self, kind: str, changed: list[_StoredSecret], removed_ids: list[str]) -> None:
        for removed_id in removed_ids:
            self._by_project.get(removed_id.partition("/")[0], {}).pop((kind, removed_id), None)
        for stored in changed:
            self._by_project.setdefault(stored.project_id, {})[stored.key] = _wrap(stored)

    async def _reencrypt_with_current_key(self, org: str) -> None:
        try:
            async with self._store.changing():
                await self._store_key(org, self._organisation_key(org))
        except Unavailable:
            logger.warning(
                "an organisation's secrets cannot be read, as a key is missing", extra={"org": org}
            )

    async def _store_key(self, name: str, key: bytes) -> None:
        current = self._keyring.current
        org = _StoredOrganisation(
            name=name, server_key_id=current.id.hex(), sealed_key=_encrypt(current.secret, key, name)
        )
        await self._store.commit({("org", name): org})

    def _organisation_key(self, name: str) -> bytes:
        org = self._organisations[name]
        try:
            return _decrypt(self._keyring.find(bytes.fromhex(org.server_key_id)).secret, org.sealed_key, name)
        except (KeyMissing, InvalidTag):
            raise _unreadable_error() from None

    def for_project(self, project_id: str) -> list[Secret]:
        """Return a project's secrets."""
        return list(self._by_project.get(project_id, {}).values())

    def value(self, secret: Secret) -> bytes:
        """Decrypt a plain secret, or raise `Unavailable` if its key is missing or its row was altered."""
        if isinstance(secret, AwsSecret):
            message = f"The secret {secret.name} is an AWS key, which is never sent. Use a plain secret."
            raise Invalid("invalid_request", message)
        return self._unseal(secret.stored)

    def aws_key(self, secret: AwsSecret) -> str:
        """Decrypt an AWS secret's secret access key, or raise as `value` does."""
        return self._unseal(secret.stored).decode()

    def _named(self, project_id: str, name: str) -> list[DocumentKey]:
        return [secret.stored.key for secret in self.for_project(project_id) if secret.name == name]

    def _unseal(self, stored: _StoredSecret) -> bytes:
        try:
            return _decrypt(self._organisation_key(stored.org), stored.sealed_value, *stored.associated_data)
        except InvalidTag:
            raise _unreadable_error() from None

    async def put(
        self, principal: Principal, project: admin_models.Project, name: str, request: SecretRequest
    ) -> admin_models.Secret:
        """Create or replace a secret."""
        value, access = _validated_value(name, request), validated_access(request)
        org = f"{project.org}/aws" if access else project.org
        async with self._store.changing():
            if sum(secret.name != name for secret in self.for_project(project.id)) >= limits.MAX_SECRETS:
                raise TooMany("too_many_secrets", f"A project may have {limits.MAX_SECRETS}. Delete some.")
            # An organisation with no secrets gets a new key, which is how it recovers from a lost one.
            if not any(
                s.stored.org == org
                for project_secrets in self._by_project.values()
                for s in project_secrets.values()
            ):
                await self._store_key(org, AESGCM.generate_key(256))
            stored = _StoredSecret(
                name=name,
                hosts=[host.strip() for host in request.hosts],
                updated_at=datetime.now(UTC),
                org=org,
                project_id=project.id,
                sealed_value="",
            )
            if access:
                stored = _StoredAwsSecret(**stored.model_dump(), access=access)
            stored.sealed_value = _encrypt(
                self._organisation_key(org), value.encode(), *stored.associated_data
            )
            for_aws = {"kind": "aws", "role_arn": access.role_arn} if access else {}
            audit_entry = audit_chain.entry(
                "secret_set", project.id, actor=principal.actor, name=name, hosts=stored.hosts, **for_aws
            )
            replaced = dict.fromkeys(self._named(project.id, name))
            await self._store.commit({**replaced, stored.key: stored}, audit_entry)
        return _wrap(stored).view()

    async def delete(self, principal: Principal, project_id: str, name: str) -> None:
        async with self._store.changing():
            if not (keys := self._named(project_id, name)):
                raise NotFound("secret_not_found", f"The project has no secret {name[:128]!r}. List them.")
            audit_entry = audit_chain.entry("secret_deleted", project_id, actor=principal.actor, name=name)
            await self._store.commit(dict.fromkeys(keys), audit_entry)


def _wrap(stored: _StoredSecret) -> Secret:
    return AwsSecret(stored) if isinstance(stored, _StoredAwsSecret) else Secret(stored)


def _unreadable_error() -> Unavailable:
    message = (
        "The organisation's secrets cannot be decrypted. "
        "Put the server's old key back in keys_dir, or delete them all and set them again."
    )
    return Unavailable("secrets_unreadable", message)
