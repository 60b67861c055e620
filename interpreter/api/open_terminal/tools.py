"""The routes that are a model's tools, and the OpenAPI document from which Open WebUI makes them."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from interpreter.api.routing import Route
from interpreter.sessions.messages import Json

TOOL = {200: dict}
"""The responses of a route that is a tool. The endpoint's name and docstring are the tool's."""
_KEYWORDS = ("type", "description", "enum", "default", "minimum", "maximum", "required")


class _PlainSchema(GenerateJsonSchema):
    """Schemas with no unions, as Open WebUI shows a model any union in a query as a string."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])


def _shortened(schema: Json, definitions: Json) -> Json:
    """Put definitions in place of references, and keep only what is worth a model's tokens."""
    if "$ref" in schema:
        return _shortened(definitions[schema["$ref"].rpartition("/")[2]] | {"description": None}, definitions)
    short = {key: schema[key] for key in _KEYWORDS if schema.get(key) not in (None, [])}
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            short[key] = _shortened(schema[key], definitions)
    if patterned := schema.get("patternProperties"):
        short["additionalProperties"] = _shortened(next(iter(patterned.values())), definitions)
    if "properties" in schema:
        short["properties"] = {
            key: _shortened(each, definitions) for key, each in schema["properties"].items()
        }
    return short


def _schema(model: type[BaseModel]) -> Json:
    schema = model.model_json_schema(schema_generator=_PlainSchema)
    return _shortened(schema | {"description": None}, schema.get("$defs", {}))


def _operation(route: Route) -> Json:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", route.path)
    ]
    if "options" in route.needs:
        options = _schema(route.needs["options"])
        parameters += [
            {"name": name, "in": "query", "required": name in options.get("required", ()), "schema": schema}
            for name, schema in options["properties"].items()
        ]
    operation: dict[str, Any] = {
        "operationId": route.endpoint.__name__,
        "description": " ".join((inspect.getdoc(route.endpoint) or "").split()),
        "parameters": parameters,
        "responses": {"200": {"description": "The result."}},
    }
    if "body" in route.needs:
        content = {"application/json": {"schema": _schema(route.needs["body"])}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def document(routes: Iterable[Route]) -> Json:
    """Describe those of the routes that are tools."""
    paths: dict[str, Json] = {}
    for route in routes:
        if route.responses is TOOL:
            paths.setdefault(route.path, {})[route.method.lower()] = _operation(route)
    return {"openapi": "3.1.0", "info": {"title": "Cellblock for Open WebUI", "version": "1"}, "paths": paths}
