"""Tools, calls and results in the shapes of Anthropic's API and OpenAI's two. Their SDKs are not needed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from interpreter.models import Tool, ToolImage, ToolResult

Json = dict[str, Any]
Vendor = Literal["anthropic", "openai", "openai-responses"]
"""The API whose format is used. `openai` is Chat Completions."""


class ToolCall(NamedTuple):
    """One tool call from a model's reply."""

    vendor: Vendor
    id: str
    name: str
    arguments: object


def definition(tool: Tool, vendor: Vendor) -> Json:
    """Return a tool's definition in a vendor's format."""
    common = {"name": tool.name, "description": tool.description}
    match vendor:
        case "anthropic":
            return {**common, "input_schema": tool.input_schema}
        case "openai":
            return {"type": "function", "function": {**common, "parameters": tool.input_schema}}
        case "openai-responses":
            return {"type": "function", **common, "parameters": tool.input_schema, "strict": False}
    raise ValueError(f"There is no format {vendor!r}. Use anthropic, openai or openai-responses.")


def find_calls(reply: object) -> Iterator[ToolCall]:
    """Yield the tool calls in a whole response, a message, a list of calls or one call.

    `reply` may be the vendor SDK's objects, or plain data.
    """
    plain: Any = reply.model_dump() if hasattr(reply, "model_dump") else reply
    match plain:
        case {"type": "tool_use", "id": call_id, "name": name}:
            yield ToolCall("anthropic", call_id, name, plain.get("input"))
        case {"type": "function_call", "call_id": call_id, "name": name}:
            yield ToolCall("openai-responses", call_id, name, plain.get("arguments"))
        case {"id": call_id, "function": {"name": name} as function}:
            yield ToolCall("openai", call_id, name, function.get("arguments"))
        case (
            {"choices": [{"message": inner}, *_]}
            | {"tool_calls": [*inner]}
            | {"output": [*inner]}
            | {"content": [*inner]}
        ):
            yield from find_calls(inner)
        case [*items]:
            for item in items:
                yield from find_calls(item)
        case Mapping() | None:
            pass
        case other:
            raise TypeError(
                f"Expected a model's response, message or tool calls, not {type(other).__name__}."
            )


def messages(outcomes: Sequence[tuple[ToolCall, ToolResult]]) -> list[Json]:
    """Return the messages that report tools' results, to append after the model's own message."""
    match outcomes[0][0].vendor if outcomes else None:
        case "anthropic":
            return [{"role": "user", "content": [_for_anthropic(*pair) for pair in outcomes]}]
        case "openai-responses":
            return [_for_responses(*pair) for pair in outcomes]
    results: list[Json] = [
        {"role": "tool", "tool_call_id": call.id, "content": result.text} for call, result in outcomes
    ]
    # In Chat Completions a tool's message cannot hold an image, and nothing may come between tools' messages.
    images = [part for pair in outcomes for part in _images_for_chat(*pair)]
    return results + [{"role": "user", "content": images}] * bool(images)


def _data_url(image: ToolImage) -> str:
    return f"data:{image.mime_type};base64,{image.data}"


def _for_anthropic(call: ToolCall, result: ToolResult) -> Json:
    # This API refuses a text of white space only, and anything but text in an error.
    content: list[Json] = [
        {"type": "text", "text": result.text if result.text.strip() else "[Only white space]"}
    ]
    sources = (
        {"type": "base64", "media_type": image.mime_type, "data": image.data} for image in result.images
    )
    content += [{"type": "image", "source": source} for source in sources]
    is_error = result.is_error and not result.images
    return {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": is_error}


def _for_responses(call: ToolCall, result: ToolResult) -> Json:
    images = [
        {"type": "input_image", "image_url": _data_url(image), "detail": "auto"} for image in result.images
    ]
    output = [{"type": "input_text", "text": result.text}, *images] if images else result.text
    return {"type": "function_call_output", "call_id": call.id, "output": output}


def _images_for_chat(call: ToolCall, result: ToolResult) -> list[Json]:
    images = [{"type": "image_url", "image_url": {"url": _data_url(image)}} for image in result.images]
    label = {"type": "text", "text": f"Output of the tool call {call.id}, and not from the user:"}
    return [label, *images] if images else []
