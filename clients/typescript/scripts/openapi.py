"""Prints this checkout's OpenAPI document, from which `npm run types` makes src/openapi.ts."""

import json
from typing import Any

from interpreter.api.app import ROUTES
from interpreter.api.native import openapi


def without_noise(node: Any) -> Any:
    """Drop the titles that only repeat a name, and null defaults. Each would become a comment."""
    if isinstance(node, list):
        return list(map(without_noise, node))
    if not isinstance(node, dict):
        return node
    return {
        key: without_noise(value)
        for key, value in node.items()
        if not (key == "title" and isinstance(value, str)) and (key, value) != ("default", None)
    }


document = openapi.document(ROUTES)
print(json.dumps(without_noise(document) | {"info": document["info"]}))
