"""The server's access control: its projects, users, tokens, secrets and signed tickets."""

import time
from collections.abc import Callable, Sequence

from interpreter.common.oidc_settings import IssuerSettings
from interpreter.errors import Conflict, Forbidden, Gone, RequestError, Unauthorized
from interpreter.policy.alert_keys import AlertKeys
from interpreter.policy.audited_store import AuditedStore
from interpreter.policy.egress_rules import Rule
from interpreter.policy.projects import Projects
from interpreter.policy.roles import DEFAULT_PROJECT, Principal
from interpreter.policy.roster import Roster
from interpreter.policy.secrets import Secrets
from interpreter.policy.signatures import Signer
from interpreter.policy.tokens import Tokens
from interpreter.policy.users import Users
from interpreter.store import audit_chain
from interpreter.store.audit import AuditPages
from interpreter.store.keys import Keyring
from interpreter.store.registry import Registry
from interpreter.store.sealing import EnvSealer


class AccessControl:
    """A server's projects, users, tokens and secrets, and the signing and checking of its tickets."""

    def __init__(
        self,
        registry: Registry,
        audit: AuditPages,
        keyring: Keyring,
        operator_token: str,
        common_rules: Sequence[Rule],
        issuers: Sequence[IssuerSettings],
        sealer: EnvSealer,
    ) -> None:
        self.store = AuditedStore(registry)
        self.projects = Projects(self.store, common_rules)
        self.users = Users(self.store, self.projects, issuers)
        self.tokens = Tokens(self.store, operator_token, self.users)
        self.roster = Roster(self.store, self.users, self.tokens, sealer)
        self.secrets = Secrets(self.store, keyring)
        self.alert_keys = AlertKeys(self.store, self.projects, sealer)
        self.signer = Signer(keyring.current.secret, operator_token)
        self.audit = audit

    async def load(self) -> None:
        """Load the projects, users, tokens and secrets from the database."""
        for part in (self.projects, self.users, self.tokens, self.secrets, self.alert_keys):
            await part.load()

    def count_request(self, principal: Principal) -> Principal:
        """Count a request against its project's rate limit, and return the principal.

        The operator's requests are not counted, so that no limit can lock it out.
        """
        if not principal.is_operator:
            self.projects.get(principal.project_id).enforce_rate_limit("requests_per_minute")
        return principal

    def issue_ticket(self, principal: Principal, expiry: int, purpose: str, *claims: str) -> str:
        """Sign a ticket for one purpose. It lasts until `expiry`, or the end of the principal's token."""
        fields = (str(expiry), principal.reference)
        return ".".join([*fields, self.signer.sign(purpose, *fields, *claims)])

    def verify_ticket(self, ticket: str, purpose: str, *claims: str) -> Principal:
        """Verify a ticket, and return the principal that it was issued for."""
        *fields, signature = ticket.split(".")
        if len(fields) != 2 or not self.signer.has_signed(signature, purpose, *fields, *claims):
            raise Forbidden(
                "link_invalid", "This link was altered, or is not this server's. Ask for a new one."
            )
        if int(fields[0]) <= time.time():
            raise Gone("link_expired", "This link has expired. Ask for a new one.")
        try:
            return self.tokens.principal_for(fields[1])
        except Unauthorized:
            raise Gone(
                "link_expired", "This link ended with the token that made it. Ask for a new one."
            ) from None

    async def delete_project(
        self, principal: Principal, project_id: str, require_empty: Callable[[], None]
    ) -> None:
        """Delete a project with its tokens and secrets. Its audit records stay."""
        if project_id == DEFAULT_PROJECT:
            raise Conflict("project_conflict", "The default project cannot be deleted.")
        async with self.store.changing():
            require_empty()
            # Removed at once, so that no session starts in it while this is stored.
            project = self.projects.by_id.pop(self.projects.get(project_id).id)
            tokens = self.tokens.keys_of(project_id)
            secrets = [secret.stored.key for secret in self.secrets.for_project(project_id)]
            try:
                await self.store.commit(
                    dict.fromkeys(
                        [
                            self.projects.key_of(project_id),
                            *tokens,
                            *secrets,
                            *self.alert_keys.keys_of(project_id),
                        ]
                    ),
                    audit_chain.entry("project_deleted", project_id, actor=principal.actor),
                )
            except RequestError:
                self.projects.by_id[project_id] = project
                raise
