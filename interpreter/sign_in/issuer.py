"""One OpenID Connect provider as this server sees it: its metadata and keys, and its token endpoint."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, NamedTuple

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.httpx_client import AsyncOAuth2Client
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
from joserfc.errors import JoseError
from joserfc.jwk import KeySet
from pydantic import AfterValidator, BaseModel

from interpreter.common import limits
from interpreter.common.oidc_settings import DISCOVERY_PATH, IssuerSettings, check_issuer_url
from interpreter.common.tasks import Background, in_thread
from interpreter.errors import Unavailable

logger = logging.getLogger(__name__)
_FRESH_FOR_S = 300
_USABLE_FOR_S = 24 * 3600
# Anyone can send a JWT with an unknown key, and must not be able to flood the issuer through us.
_SOONEST_S = 1
_WANTED_SCOPES = ("profile", "email", "groups", "offline_access")
_Endpoint = Annotated[str, AfterValidator(check_issuer_url)]


class Metadata(BaseModel):
    """The fields that we use of an issuer's discovery document."""

    issuer: str
    jwks_uri: _Endpoint
    authorization_endpoint: _Endpoint | None = None
    token_endpoint: _Endpoint | None = None
    userinfo_endpoint: _Endpoint | None = None
    scopes_supported: list[str] = ["profile", "email"]
    token_endpoint_auth_methods_supported: list[str] = ["client_secret_basic"]


class Published(NamedTuple):
    """What an issuer publishes, and when that was fetched."""

    metadata: Metadata
    keys: KeySet
    fetched_at: float


class Refused(Exception):
    """An issuer's refusal of a code or a refresh token, with OAuth's `error`."""

    def __init__(self, error: str, description: str | None) -> None:
        super().__init__(f"{error}: {description}" if description else error)
        self.error = error


class Issuer:
    """Calls one provider. What it publishes is fetched when first needed, and renewed in the background."""

    def __init__(self, settings: IssuerSettings, background: Background) -> None:
        self.settings, self._background = settings, background
        self._published: Published | None = None
        self._fetching: asyncio.Task[Published] | None = None
        self._asked_at = -math.inf
        self._last_failure = ""
        self._tls: Any = None

    def _unavailable(self, why: str) -> Unavailable:
        if why != self._last_failure:
            logger.warning("an issuer cannot be used", extra={"issuer": self.settings.issuer, "why": why})
        self._last_failure = why
        message = f"The sign-in provider {self.settings.issuer} cannot be used now: {why}. Try again."
        return Unavailable("issuer_unavailable", message, retry_after_s=5)

    @asynccontextmanager
    async def _client(self, **options: Any) -> AsyncIterator[AsyncOAuth2Client]:
        """Yield a client for a few calls. Whatever goes wrong with them is raised as `Unavailable`."""
        self._tls = self._tls or await in_thread(httpx2.create_ssl_context)
        try:
            async with (
                asyncio.timeout(limits.ISSUER_TIMEOUT_S),
                AsyncOAuth2Client(
                    self.settings.client_id, verify=self._tls, timeout=None, **options
                ) as client,
            ):
                yield client
        except TimeoutError:
            raise self._unavailable(f"it did not answer in {limits.ISSUER_TIMEOUT_S} s") from None
        except httpx2.HTTPStatusError as error:
            raise self._unavailable(f"{error.request.url} answered {error.response.status_code}") from None
        except httpx2.HTTPError as error:
            raise self._unavailable(f"it could not be reached ({error})") from None
        except (ValueError, TypeError, KeyError, JoseError):
            raise self._unavailable("its answer is not what OpenID Connect asks for") from None

    def cached(self) -> Published | None:
        """Return what was last fetched, unless that is too old. Start to renew it if it is stale."""
        if self._published is None:
            return None
        age_s = time.monotonic() - self._published.fetched_at
        if age_s > _FRESH_FOR_S and time.monotonic() - self._asked_at > _FRESH_FOR_S / 10:
            self._start_fetch()
        return self._published if age_s < _USABLE_FOR_S else None

    async def published(self) -> Published:
        return self.cached() or await self.fetch()

    async def fetch(self) -> Published:
        """Fetch the metadata and the keys anew. Callers who come meanwhile share the fetch."""
        return await asyncio.shield(self._start_fetch())

    def _start_fetch(self) -> asyncio.Task[Published]:
        if self._fetching is None or self._fetching.done():
            wait_s = max(self._asked_at + _SOONEST_S - time.monotonic(), 0)
            self._asked_at = time.monotonic() + wait_s
            self._fetching = self._background.spawn(self._fetch(wait_s))
        return self._fetching

    async def _fetch(self, after_s: float) -> Published:
        await asyncio.sleep(after_s)
        async with self._client() as client:

            async def get(url: str) -> Any:
                return (await client.request("GET", url, withhold_token=True)).raise_for_status().json()

            metadata = Metadata.model_validate(await get(self.settings.key + DISCOVERY_PATH))
            if metadata.issuer.rstrip("/") != self.settings.key:
                raise self._unavailable(f"it calls itself {metadata.issuer[:200]}. Set issuer to that")
            keys = KeySet.import_key_set(await get(metadata.jwks_uri))
        self._published, self._last_failure = Published(metadata, keys, time.monotonic()), ""
        return self._published

    async def scopes(self) -> list[str]:
        """Return the scopes to ask for. Providers refuse a request that has one which they do not know."""
        supported = (await self.published()).metadata.scopes_supported
        wanted = self.settings.scopes or [scope for scope in _WANTED_SCOPES if scope in supported]
        return list(dict.fromkeys(["openid", *wanted]))

    async def authorization_url(self, redirect_uri: str, state: str, challenge: str, nonce: str) -> str:
        # Fetched anew, or a user would be sent to the page of a provider that is down.
        if (endpoint := (await self.fetch()).metadata.authorization_endpoint) is None:
            raise self._unavailable("it has no page to sign in at")
        pkce = {"code_challenge": challenge, "code_challenge_method": "S256"}
        scopes, client_id = await self.scopes(), self.settings.client_id
        return prepare_grant_uri(
            endpoint, client_id, "code", redirect_uri, scopes, state, nonce=nonce, **pkce
        )

    async def request_tokens(self, **grant: Any) -> dict[str, Any]:
        """Send a grant to the token endpoint, and return its answer. Raise `Refused` for a refusal."""
        metadata, secret = (await self.published()).metadata, self.settings.client_secret
        takes_basic = "client_secret_basic" in metadata.token_endpoint_auth_methods_supported
        method = "none" if secret is None else "client_secret_basic" if takes_basic else "client_secret_post"
        login = {"client_secret": secret and secret.get_secret_value(), "token_endpoint_auth_method": method}
        async with self._client(**login) as client:
            try:
                return dict(await client.fetch_token(metadata.token_endpoint or "", **grant))
            except AuthlibBaseError as error:
                raise Refused(str(error.error)[:100], str(error.description or "")[:300]) from None

    async def user_info(self, tokens: dict[str, Any]) -> dict[str, Any] | None:
        """Return the claims that an access token gives, or None if the issuer has no endpoint for that."""
        if (endpoint := (await self.published()).metadata.userinfo_endpoint) is None:
            return None
        async with self._client() as client:
            headers = {"Authorization": f"Bearer {tokens['access_token']}"}
            reply = await client.request("GET", endpoint, withhold_token=True, headers=headers)
            return dict(reply.raise_for_status().json())
