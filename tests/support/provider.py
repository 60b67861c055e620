"""A real OpenID Connect provider on loopback: npm's oidc-provider, with a realm for each test."""

import json
import subprocess
import time
import urllib.request
import uuid
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import aiohttp
import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support import node

CLIENT_ID, CLIENT_SECRET, AUDIENCE = "cellblock", "a secret: with + signs & spaces", "cellblock-api"
GRANTS = [
    {"group": "analysts", "project": "acme/data", "role": "runner"},
    {"group": "reviewers", "project": "data", "role": "approver"},
    {"group": "leads", "project": "data", "role": "admin"},
    {"group": "readers", "project": "data", "role": "viewer"},
    {"group": "sellers", "project": "sales", "role": "runner"},
    {"group": "operators", "role": "operator"},
]


@cache
def private_key(name):
    return rsa.generate_private_key(65537, 2048)


@contextmanager
def provider():
    """Yields its URL."""
    folder = node.install(Path(__file__).parents[1] / "sign_in/provider")
    with subprocess.Popen(
        ["node", folder / "main.mjs"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as running:
        yield f"http://127.0.0.1:{int(running.stdout.readline())}"


class Realm:
    """One issuer. Each account's name is its subject, and its address is that name at example.com."""

    def __init__(self, provider_url):
        self._name = uuid.uuid4().hex
        self._provider_url, self.issuer = provider_url, f"{provider_url}/{self._name}"
        self.state = {"accounts": {}, "clients": [], "audience": AUDIENCE, "withRefresh": True}
        self.use_keys("first")

    def change(self, **changes):
        """Returns the paths of all requests that it has had."""
        self.state |= changes
        url = f"{self._provider_url}/realms/{self._name}"
        with urllib.request.urlopen(
            urllib.request.Request(url, json.dumps(self.state).encode(), method="PUT")
        ) as reply:
            return json.load(reply)

    def use_keys(self, *names):
        """It signs with the first."""
        self.key_name = names[0]
        keys = (jwt.algorithms.RSAAlgorithm.to_jwk(private_key(name), as_dict=True) for name in names)
        self.change(
            keys=[
                {**{part: key[part] for part in key if part != "key_ops"}, "kid": name}
                for name, key in zip(names, keys, strict=True)
            ]
        )

    def set_groups(self, **groups_by_user):
        """None disables the account."""
        accounts = self.state["accounts"] | {
            user: {"email": f"{user}@example.com", "groups": groups.split()} if groups is not None else None
            for user, groups in groups_by_user.items()
        }
        self.change(accounts=accounts)

    def register(self, *server_urls, org=None, secret=CLIENT_SECRET):
        callbacks = [f"{url}/v1/sign-in/callback" + (f"/{org}" if org else "") for url in server_urls]
        client = {
            "client_id": CLIENT_ID,
            "redirect_uris": callbacks,
            "grant_types": ["authorization_code", "refresh_token"],
        }
        self.change(
            clients=[
                client | ({"client_secret": secret} if secret else {"token_endpoint_auth_method": "none"})
            ]
        )

    def setting(self, **changes):
        own = {
            "issuer": self.issuer,
            "client_id": CLIENT_ID,
            "client_secret": CLIENT_SECRET,
            "audience": AUDIENCE,
        }
        return own | {"grants": GRANTS} | changes

    def jwt(self, user, groups, *, key=None, algorithm="RS256", kid=None, **changes):
        """Sign with the realm's key even claims that the provider would refuse. None leaves one out."""
        now = int(time.time())
        claims = {
            "iss": self.issuer,
            "sub": user,
            "aud": AUDIENCE,
            "iat": now,
            "exp": now + 600,
            "jti": uuid.uuid4().hex,
        }
        claims |= {
            "email": f"{user}@example.com",
            "groups": None if groups is None else groups.split(),
            **changes,
        }
        key = private_key(self.key_name) if key is None and algorithm != "none" else key
        present = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(present, key, algorithm, headers={"kid": kid or self.key_name})


async def browse(url, user, *, stop_at=None, **form):
    """Go through the provider's pages as a browser would. Return the last URL and its text.

    A URL that starts with `stop_at`, or has a fragment, is returned without being opened.
    """
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as browser:
        while not (urlsplit(url).fragment or (stop_at and url.startswith(stop_at))):
            method = "POST" if "/login/" in url else "GET"
            data = {"user": user, **form} if method == "POST" else None
            async with browser.request(method, url, data=data, allow_redirects=False) as reply:
                if "Location" not in reply.headers:
                    return url, await reply.text()
                url = urllib.parse.urljoin(url, reply.headers["Location"])
    return url, ""


async def code_for(api, user, **request):
    """Begin a sign-in and go through it. Return the request that would finish it."""
    pending = (await api.request("POST", "/v1/sign-in", request)).expect(200)
    url, text = await browse(pending["url"], user)
    answer = dict(parse_qsl(urlsplit(url).fragment))
    assert answer.get("state") == pending["state"], (url, text)
    return {"state": pending["state"], "code": answer["code"], "code_verifier": pending["code_verifier"]}


async def sign_in(api, user, **request):
    return (await api.request("POST", "/v1/sign-in/token", await code_for(api, user, **request))).expect(200)[
        "token"
    ]
