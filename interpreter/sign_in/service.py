"""The front doors' way into sign-in, and the loop that asks issuers about their users again."""

import asyncio
import logging
from collections.abc import Sequence
from urllib.parse import quote

from interpreter.common.oidc_settings import IssuerSettings
from interpreter.common.tasks import Background
from interpreter.errors import Forbidden, Invalid, NotFound, RequestError
from interpreter.models.users import PendingSignIn, SignedIn, SignInCode, SignInOptions, SignInRequest
from interpreter.policy.access_control import AccessControl
from interpreter.policy.users import StoredUser
from interpreter.sign_in import code_flow
from interpreter.sign_in.code_flow import State
from interpreter.sign_in.issuer import Issuer, Refused
from interpreter.sign_in.jwts import Jwts

logger = logging.getLogger(__name__)
CALLBACK_PATH = "/v1/sign-in/callback"
_RECHECKS_AT_ONCE = 20
_LOOK_EVERY_S = 10


def _redirect_uri(base_url: str, issuer: Issuer) -> str:
    """Return an issuer's own callback. With a shared one, an issuer could have another's code sent to it."""
    org = issuer.settings.org
    return base_url + CALLBACK_PATH + (f"/{quote(org, safe='')}" if org else "")


class SignIn:
    """A server's issuers."""

    def __init__(
        self, settings: Sequence[IssuerSettings], access_control: AccessControl, background: Background
    ) -> None:
        self._access_control, self._signer, self._background = (
            access_control,
            access_control.signer,
            background,
        )
        self._issuers = {each.key: Issuer(each, background) for each in settings}
        self._by_org = {i.settings.org and i.settings.org.lower(): i for i in self._issuers.values()}
        only = next(iter(self._issuers.values())) if len(settings) == 1 else None
        self._default = self._by_org.get(None, only)
        self.jwts = Jwts(self._issuers, access_control)

    def start(self) -> asyncio.Task[None]:
        """Start the loop. Cancel the task to stop it."""
        every_s = min(_LOOK_EVERY_S, *(i.settings.recheck_every_s / 2 for i in self._issuers.values()))
        return self._background.repeat("user_rechecks", self._recheck_due, every_s=every_s)

    def options(self) -> SignInOptions:
        has_others = any(issuer is not self._default for issuer in self._issuers.values())
        return SignInOptions(has_default=self._default is not None, has_organisations=has_others)

    def issuer_of(self, org: str | None) -> Issuer:
        """Return an organisation's issuer, or with None the default one."""
        if issuer := self._by_org.get(org.strip().lower()) if org else self._default:
            return issuer
        why = f"The organisation {org!r} has no sign-in here" if org else "Name your organisation to sign in"
        raise NotFound("issuer_not_found", f"{why}.")

    async def begin(self, request: SignInRequest, base_url: str) -> PendingSignIn:
        if (request.return_to == "loopback") != (request.port is not None):
            raise Invalid("invalid_request", "port: give one if, and only if, return_to is loopback.")
        issuer = self.issuer_of(request.org)
        return await code_flow.begin(issuer, self._signer, request, _redirect_uri(base_url, issuer))

    def check_callback(self, org: str | None, state: str, named_issuer: str | None) -> State:
        """Check that a browser is back from the issuer that it was sent to, and return where it goes next."""
        decoded = State.decode(state, self._signer)
        if decoded.org != org or (
            named_issuer and named_issuer.rstrip("/") != self.issuer_of(org).settings.key
        ):
            raise code_flow.failed("the answer is from another provider than the one that was asked")
        return decoded

    async def finish(self, code: SignInCode, base_url: str) -> SignedIn:
        state, access_control = State.decode(code.state, self._signer), self._access_control
        issuer = self.issuer_of(state.org)
        statement = await code_flow.finish(issuer, self._signer, state, code, _redirect_uri(base_url, issuer))
        user = await access_control.roster.accept(statement)
        made = await access_control.tokens.create_for_sign_in(user, issuer.settings.sign_in_lasts_s)
        assert made.expires_at is not None
        return SignedIn(token=made.token, expires_at=made.expires_at, user=access_control.users.view(user))

    async def _recheck_due(self) -> None:
        while due := await self._access_control.roster.claim_due(_RECHECKS_AT_ONCE):
            # A refresh token may work only once, so a shutdown must not cut this short.
            await asyncio.wait([self._background.spawn(self._recheck(user)) for user in due])
            if len(due) < _RECHECKS_AT_ONCE:
                return

    async def _recheck(self, user: StoredUser) -> None:
        """Renew a user's sign-in, which tells their present groups. If that fails, nothing changes."""
        roster = self._access_control.roster
        try:
            await roster.accept(
                await code_flow.renew(self._issuers[user.issuer], user.subject, roster.refresh_token(user))
            )
        except Forbidden:
            pass
        except (Refused, RequestError) as error:
            if isinstance(error, Refused) and error.error == "invalid_grant":
                await roster.suspend(user)
            else:
                logger.warning("a user could not be rechecked", extra={"user": user.id, "why": str(error)})
