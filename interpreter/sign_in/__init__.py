"""Single sign-on with OpenID Connect: the code flow, and the issuers' JWTs as tokens.

Nothing of a sign-in is stored until it has succeeded, so any node can serve any step. An issuer that is down
stops only new sign-ins and JWTs with unknown keys. A server without the setting `oidc` imports none of it.
"""

from importlib.util import find_spec

from interpreter.errors import SetupError


def require_oidc_extra() -> None:
    if not all(map(find_spec, ("authlib", "httpx2"))):
        raise SetupError("The setting oidc needs the extra `oidc`: pip install '.[oidc]' in the checkout.")
