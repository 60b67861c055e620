"""Discovery of the server's URL and token."""

import os
from urllib.parse import urlsplit

from interpreter.client.logins import Logins
from interpreter.errors import SetupError


def server_url(url: str | None) -> str:
    """Check a server's URL, and return it in its usual form. The default is the local server's."""
    url = (url or "").strip() or _local_url()
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.fragment or parts.username:
        raise SetupError("The server's URL must look like http://127.0.0.1:8888, with any base path.")
    return url.rstrip("/")


def locate(url: str | None, token: str | None) -> tuple[str, str]:
    """Return the URL and the token: as given, else from the environment, a login or the local server."""
    token = (token or os.environ.get("CELLBLOCK_TOKEN", "")).strip()
    logins = Logins() if token else Logins.load()
    url = server_url(url or os.environ.get("CELLBLOCK_URL", "").strip() or logins.latest_url)
    token = token or logins.tokens.get(url)
    # The local server's token is never sent to another machine.
    if not token and urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1"):
        token = _local_token()
    if not (token and token.isascii() and token.isprintable()):
        message = "No token. Set CELLBLOCK_TOKEN to the one that `cellblock serve` printed"
        raise SetupError(f"{message}, or run `cellblock login`.")
    return url, token


def _local_url() -> str:
    # pydantic_settings is slow to import, and a client that is given a URL and a token never needs it.
    from interpreter.common import shared_settings

    local = shared_settings.load()
    return f"{'https://localhost' if local.tls_cert_path else 'http://127.0.0.1'}:{local.port}"


def _local_token() -> str | None:
    from interpreter.common import shared_settings

    return shared_settings.stored_token(shared_settings.load())
