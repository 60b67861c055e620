"""Routes for images."""

import asyncio
from contextlib import suppress

from pydantic import Field

from interpreter import models
from interpreter.api.base_handlers import Services
from interpreter.api.native.sessions import ProjectQuery
from interpreter.api.request_body import RequestBody
from interpreter.api.routing import JsonReply, Routes
from interpreter.common import limits
from interpreter.errors import RequestError
from interpreter.models import Page
from interpreter.models.base import SandboxPath
from interpreter.policy.roles import Principal

routes = Routes()
_IMAGE = "/v1/images/{name}"
_DRAIN_S = 20


class ImagesQuery(ProjectQuery):
    """The query of the list of images."""

    after: str = Field("", max_length=128)
    limit: int = Field(limits.MAX_PAGE_ITEMS, ge=1, le=limits.MAX_PAGE_ITEMS)


class UploadQuery(ProjectQuery):
    """The query of an image's upload."""

    python: SandboxPath | None = None
    """The path of the image's Python. By default it is looked for."""


@routes.add("GET", "/v1/images", "read", {200: Page[models.Image]})
async def list_images(services: Services, principal: Principal, query: ImagesQuery) -> JsonReply:
    """List the server's images and the project's own, by name, with those that are being imported."""
    principal = query.apply(services.sessions, principal)
    return JsonReply(services.images.page(principal, query.after, query.limit))


@routes.add("POST", "/v1/images", "administer", {201: models.Image, 202: models.Image})
async def pull_image(
    services: Services, principal: Principal, body: models.PullRequest, query: ProjectQuery
) -> JsonReply:
    """Pull an image from a registry for the project, and answer when sessions can use it."""
    image = await services.images.pull(query.apply(services.sessions, principal), body)
    return _imported(image, query, 201 if body.wait else 202)


@routes.add("PUT", _IMAGE, "administer", {201: models.Image})
async def upload_image(
    services: Services, principal: Principal, name: str, query: UploadQuery, upload: RequestBody
) -> JsonReply:
    """Upload a `docker save`, OCI or root-filesystem archive, and answer when sessions can use it."""
    principal = query.apply(services.sessions, principal)
    try:
        image = await services.images.upload(
            principal, name, query.python, upload.declared_size, upload.chunks()
        )
    except RequestError:
        # Many clients cannot read the cause while still sending, and an image is larger than other bodies.
        if upload.is_wanted.is_set():
            await _discard_rest(upload)
        raise
    return _imported(image, query, 201)


async def _discard_rest(upload: RequestBody) -> None:
    with suppress(TimeoutError, RequestError):
        async with asyncio.timeout(_DRAIN_S):
            async for _ in upload.chunks():
                pass


def _imported(image: models.Image, query: ProjectQuery, status: int) -> JsonReply:
    of_project = f"?project_id={image.project_id}" if query.project_id else ""
    return JsonReply(image, status, f"/v1/images/{image.name}{of_project}")


@routes.add("GET", _IMAGE, "read", {200: models.Image})
async def get_image(services: Services, principal: Principal, name: str, query: ProjectQuery) -> JsonReply:
    """Get an image, with the progress or the error of its import."""
    return JsonReply(await services.images.describe(query.apply(services.sessions, principal), name))


@routes.add("DELETE", _IMAGE, "administer", {204: None})
async def delete_image(services: Services, principal: Principal, name: str, query: ProjectQuery) -> None:
    """Delete a project's image, or stop its import. Sessions and snapshots that have it keep it."""
    await services.images.delete(query.apply(services.sessions, principal), name)
