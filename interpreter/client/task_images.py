"""Finds the image that an evaluation's task names, and pulls it for the project if it is new."""

import hashlib
import re
from contextlib import suppress

from interpreter.client.client import AsyncClient
from interpreter.errors import Forbidden, NotFound
from interpreter.models.images import IMAGE_NAME

_HASH_CHARS, _MAX_NAME_CHARS = 8, 63


def name_for(reference: str) -> str:
    """Return the name under which a reference is pulled: its last words, and a hash of all of it."""
    words = re.sub(r"[^a-z0-9._]+", "-", reference.lower())[-(_MAX_NAME_CHARS - _HASH_CHARS - 1) :]
    return f"{words.lstrip('._-') or 'image'}-{hashlib.sha256(reference.encode()).hexdigest()[:_HASH_CHARS]}"


async def _find(client: AsyncClient, reference: str) -> str | None:
    for name in (*[reference] * bool(re.fullmatch(IMAGE_NAME, reference)), name_for(reference)):
        with suppress(NotFound):
            if (await client.admin.get_image(name)).digest:
                return name
    pulled = (image for image in await client.admin.images() if image.digest and image.source == reference)
    return next((image.name for image in pulled), None)


async def ensure_image(client: AsyncClient, reference: str) -> str:
    """Return the name of the server's image for a reference, which may also be such a name."""
    if name := await _find(client, reference):
        return name
    try:
        return (await client.admin.pull_image(name_for(reference), reference)).name
    except Forbidden as refusal:
        advice = f"An admin can pull or upload it beforehand, under the name {name_for(reference)}."
        message = f"The server lacks the image {reference!r}, and may not pull it. {refusal.message} {advice}"
        raise Forbidden(refusal.code, message) from None
