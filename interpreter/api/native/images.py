"""Routes for images."""

from interpreter import models
from interpreter.api.routing import JsonReply, Routes
from interpreter.models import Page
from interpreter.sessions.manager import SessionManager

routes = Routes()


@routes.add("GET", "/v1/images", "read", {200: Page[models.Image]})
async def list_images(manager: SessionManager) -> JsonReply:
    """List the images that a session can have."""
    default = manager.catalog.image(None).name
    items = [
        models.Image(name=image.name, languages=image.languages, is_default=image.name == default)
        for image in manager.catalog.images()
    ]
    return JsonReply(Page(items=items))
