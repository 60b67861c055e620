"""Sends one alert to a webhook, signed as the Standard Webhooks specification has it."""

import base64
import hmac
import socket
import time
from concurrent.futures import Executor

import aiohttp
from aiohttp.abc import ResolveResult

from interpreter import __version__
from interpreter.common import limits
from interpreter.policy import addresses
from interpreter.policy.alert_keys import KEY_PREFIX
from interpreter.policy.posting import ProjectResolver, post_json


def signed_headers(key: str, alert_id: str, body: bytes) -> dict[str, str]:
    timestamp, secret = str(int(time.time())), base64.b64decode(key.removeprefix(KEY_PREFIX))
    digest = hmac.digest(secret, f"{alert_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "webhook-id": alert_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }


def without_metadata(found: list[ResolveResult]) -> list[ResolveResult]:
    """Refuse a name that leads to a cloud's metadata service. Private ones are the operator's choice."""
    if any(addresses.is_metadata(addresses.parse_address(result["host"])) for result in found):
        raise OSError("it leads to a cloud's metadata service")
    return found


class _Resolver(ProjectResolver):
    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        return without_metadata(await super().resolve(host, port, family))


async def post(url: str, key: str, alert_id: str, body: bytes, lookups: Executor) -> str | None:
    """Send an alert. Return None if it arrived, and else why not, in words that do not quote the URL."""
    headers = {"User-Agent": f"cellblock/{__version__}", **signed_headers(key, alert_id, body)}
    try:
        async with post_json(url, body, _Resolver(lookups), limits.WEBHOOK_TIMEOUT_S, headers) as response:
            return None if 200 <= response.status < 300 else f"it answered HTTP {response.status}"
    except TimeoutError:
        return f"it did not answer in {limits.WEBHOOK_TIMEOUT_S} s"
    except aiohttp.ClientSSLError:
        return "its certificate was refused"
    except (aiohttp.ClientError, OSError, ValueError):
        return "it could not be reached"
