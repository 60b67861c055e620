"""All that a server knows of who may do what."""

import time
from collections.abc import Callable, Sequence

from interpreter.errors import Conflict, Forbidden, Gone, RequestError, Unauthorized
from interpreter.policy.egress_rules import Rule
from interpreter.policy.ledger import Ledger
from interpreter.policy.projects import Projects
from interpreter.policy.roles import DEFAULT_PROJECT, Principal
from interpreter.policy.secrets import Secrets
from interpreter.policy.signatures import Signer
from interpreter.policy.tokens import Tokens
from interpreter.store import chain
from interpreter.store.audit import AuditTable
from interpreter.store.database import Database
from interpreter.store.keys import Keyring
from interpreter.store.registry import Registry


class Authority:
    def __init__(
        self, database: Database, keyring: Keyring, operator_token: str, common_rules: Sequence[Rule]
    ) -> None:
        self._ledger = Ledger(Registry(database))
        self.projects = Projects(self._ledger, common_rules)
        self.tokens = Tokens(self._ledger, operator_token)
        self.secrets = Secrets(self._ledger, keyring)
        self._signer = Signer(keyring.current.secret, operator_token)
        self.audit = AuditTable(database)

    async def load(self) -> None:
        for part in (self.projects, self.tokens, self.secrets):
            await part.load()

    def admit(self, principal: Principal) -> Principal:
        """Counts a request. The operator's are free, so that no limit can lock it out."""
        if not principal.is_operator:
            self.projects.get(principal.project_id).spend("requests_per_minute")
        return principal

    def issue(self, principal: Principal, expiry: int, purpose: str, *claims: str) -> str:
        """A ticket for one thing. It lasts until `expiry`, and no longer than the principal's token."""
        terms = (str(expiry), principal.token_id)
        return ".".join([*terms, self._signer.sign(purpose, *terms, *claims)])

    def bearer(self, ticket: str, purpose: str, *claims: str) -> Principal:
        *terms, signature = ticket.split(".")
        if len(terms) != 2 or not self._signer.has_signed(signature, purpose, *terms, *claims):
            raise Forbidden(
                "link_invalid", "This link was altered, or is not this server's. Ask for a new one."
            )
        if int(terms[0]) <= time.time():
            raise Gone("link_expired", "This link has expired. Ask for a new one.")
        try:
            return self.admit(self.tokens.holder(terms[1]))
        except Unauthorized:
            raise Gone(
                "link_expired", "This link ended with the token that made it. Ask for a new one."
            ) from None

    async def delete_project(
        self, principal: Principal, project_id: str, require_empty: Callable[[], None]
    ) -> None:
        """With its tokens and secrets. Its audit records stay."""
        if project_id == DEFAULT_PROJECT:
            raise Conflict("project_conflict", "The default project cannot be deleted.")
        async with self._ledger.turn:
            require_empty()
            # Out of reach at once, so that no session starts in it while this is stored.
            project = self.projects.by_id.pop(self.projects.get(project_id).id)
            tokens = self.tokens.keys_of(project_id)
            secrets = [secret.stored.key for secret in self.secrets.of(project_id)]

            def take_effect() -> None:
                self.tokens.forget(tokens)
                self.secrets.forget(project_id)

            try:
                await self._ledger.change(
                    dict.fromkeys([self.projects.key_of(project_id), *tokens, *secrets]),
                    chain.entry("project_deleted", project_id, actor=principal.actor),
                    then=take_effect,
                )
            except RequestError:
                self.projects.by_id[project_id] = project
                raise
