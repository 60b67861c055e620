"""The OpenAPI document, made from the route table and the models."""

import inspect
import re
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from interpreter import __version__
from interpreter.api.routing import ZIP, Route
from interpreter.models import ErrorBody
from interpreter.models.events import KnownEvent
from interpreter.models.terminals import TerminalEnded, TerminalOutput, TerminalResized
from interpreter.models.tools import ToolResultEvent

Json = dict[str, Any]
_BINARY = {"schema": {"type": "string", "format": "binary"}}
_BINARY_CONTENT: dict[Any, Json] = {bytes: {"application/octet-stream": _BINARY}, ZIP: {ZIP: _BINARY}}
_STREAM = "Each `data` line is an Event. A tool call's last is a ToolResultEvent."
_EVENTS = {"text/event-stream": {"schema": {"type": "string", "description": _STREAM}}}
# No route names these, as they come in errors, streams and WebSockets. Clients need their types too.
_OTHER_MODELS = (ErrorBody, KnownEvent, ToolResultEvent, TerminalOutput, TerminalResized, TerminalEnded)


def _is_model(kind: Any) -> bool:
    return inspect.isclass(kind) and issubclass(kind, BaseModel)


def document(routes: Iterable[Route]) -> Json:
    """Build the OpenAPI document for a table of routes."""
    routes = list(routes)
    used: list[tuple[Any, JsonSchemaMode]] = [(model, "serialization") for model in _OTHER_MODELS]
    for route in routes:
        used += [(route.needs.get("body"), "validation")]
        used += [(model, "serialization") for model in route.responses.values()]
    references, definitions = models_json_schema(
        [entry for entry in dict.fromkeys(used) if _is_model(entry[0])],
        ref_template="#/components/schemas/{model}",
    )
    content = {model: {"application/json": {"schema": schema}} for (model, _), schema in references.items()}
    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, content | _BINARY_CONTENT)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Cellblock", "version": __version__, "license": {"name": "Apache-2.0"}},
        "paths": paths,
        "security": [{"token": []}],
        "components": {
            "schemas": _with_event_union(definitions["$defs"]),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _with_event_union(schemas: Json) -> Json:
    """Make `Event` the union of the types of events. It keeps its common fields, which are public names."""
    union, event = schemas.pop(KnownEvent.__name__), schemas["Event"]
    # With this, a generated type would let any field be read from any event. JSON Schema allows more anyway.
    del event["additionalProperties"]
    event |= {name: union[name] for name in ("description", "discriminator", "oneOf")}
    return schemas


def _operation(route: Route, content: dict[Any, Json]) -> Json:
    responses: Json = {"default": {"description": "An error.", "content": content[ErrorBody]}}
    for status, model in route.responses.items():
        is_text = isinstance(model, str) and model not in content
        media_types = {model: {"schema": {"type": "string"}}} if is_text else content.get(model, {})
        if route.streams_events and status == 200:
            media_types = media_types | _EVENTS
        responses[str(status)] = {
            "description": HTTPStatus(status).phrase,
            **({"content": media_types} if media_types else {}),
        }
    operation: Json = {
        "operationId": route.endpoint.__name__,
        "summary": inspect.getdoc(route.endpoint),
        "parameters": list(_parameters(route)),
        "responses": responses,
    }
    body: Any = bytes if "upload" in route.needs else route.needs.get("body")
    if body in content:
        is_required = _is_model(body) and any(field.is_required() for field in body.model_fields.values())
        operation["requestBody"] = {"content": content[body], "required": is_required}
    if route.permission == "public":
        operation["security"] = []
    return operation


def _parameters(route: Route) -> Iterator[Json]:
    for name in re.findall(r"\{(\w+)\}", route.path):
        yield {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
    if query := route.needs.get("query"):
        for name, schema in query.model_json_schema()["properties"].items():
            style = {"style": "deepObject", "explode": True} if schema.get("type") == "object" else {}
            yield {"name": name, "in": "query", "schema": schema, **style}
    if route.streams_events:
        yield {"name": "Last-Event-ID", "in": "header", "schema": {"type": "integer", "minimum": 0}}
    if route.method == "POST" and "headers" in route.needs:
        yield {"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}}
