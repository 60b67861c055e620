"""What sets Jupyter's routes apart: the shape of errors, and tolerance of fields that we have no use for."""

from typing import Any

from pydantic_core import to_json

from interpreter.api.base_handlers import BaseHandler
from interpreter.api.jupyter.scope import JupyterScope
from interpreter.api.route_handler import RouteHandler
from interpreter.api.routing import LenientModel
from interpreter.errors import NotFound, RequestError


class JupyterErrorMixin(BaseHandler):
    def format_error(self, error: RequestError) -> bytes:
        return to_json({"message": error.message, "reason": error.code})


class JupyterRouteHandler(JupyterErrorMixin, RouteHandler):
    default_query_model = LenientModel

    async def add_endpoint_arguments(self, arguments: dict[str, Any]) -> None:
        arguments["scope"] = JupyterScope(self.services, arguments["principal"], arguments["pinned"])


class JupyterNotFoundHandler(JupyterErrorMixin):
    def prepare(self) -> None:
        raise NotFound("route_not_found", "This server has Jupyter's kernels, sessions and contents only.")
