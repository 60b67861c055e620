"""Handlers for Jupyter's routes, which have their own error format and ignore unknown query parameters."""

from typing import Any

from pydantic_core import to_json

from interpreter.api.base_handlers import BaseHandler
from interpreter.api.jupyter.scope import JupyterScope
from interpreter.api.route_handler import RouteHandler
from interpreter.api.routing import LenientModel
from interpreter.errors import NotFound, RequestError


class JupyterErrorMixin(BaseHandler):
    """A handler mixin that sends errors in Jupyter Server's format."""

    def format_error(self, error: RequestError) -> bytes:
        return to_json({"message": error.message, "reason": error.code})


class JupyterRouteHandler(JupyterErrorMixin, RouteHandler):
    """The handler of Jupyter's REST routes, which gives each endpoint its `JupyterScope`."""

    default_query_model = LenientModel

    async def add_endpoint_arguments(self, arguments: dict[str, Any]) -> None:
        arguments["scope"] = JupyterScope(self.services, arguments["principal"], arguments["pinned"])


class JupyterNotFoundHandler(JupyterErrorMixin):
    """The 404 for the parts of Jupyter's API that are not served."""

    def prepare(self) -> None:
        raise NotFound(
            "route_not_found", "This server has Jupyter's kernels, sessions, contents and terminals only."
        )
