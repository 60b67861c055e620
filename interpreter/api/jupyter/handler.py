"""What sets Jupyter's routes apart: the shape of errors, and tolerance of fields that we have no use for."""

from typing import Any

from pydantic_core import to_json

from interpreter.api.base import BaseHandler
from interpreter.api.handler import RouteHandler
from interpreter.api.jupyter.site import Site
from interpreter.api.routing import Lenient
from interpreter.errors import NotFound, RequestError


class JupyterErrors(BaseHandler):
    def describe(self, error: RequestError) -> bytes:
        return to_json({"message": error.message, "reason": error.code})


class JupyterRouteHandler(JupyterErrors, RouteHandler):
    plain_query = Lenient

    async def supply(self, given: dict[str, Any]) -> None:
        given["site"] = Site(self.services, given["principal"], given["pinned"])


class NoJupyterRoute(JupyterErrors):
    def prepare(self) -> None:
        raise NotFound("route_not_found", "This server has Jupyter's kernels, sessions and contents only.")
