"""A caller of the native API that answers function calls by hand."""

from tests.support.client import eventually

ADD = {
    "name": "add",
    "description": "Add two numbers.",
    "input_schema": {
        "type": "object",
        "properties": {"a": {"type": "number"}, "b": {"type": "number"}},
        "required": ["a", "b"],
        "additionalProperties": False,
    },
}
ASK = {"name": "ask"}


async def post_answer(box, cell, body):
    return await box.request("POST", f"/executions/{cell['id']}/function-results", body)


async def answer(box, cell, **fields):
    """Answer the oldest pending call."""
    return (await post_answer(box, cell, {"id": cell["function_calls"][0]["id"], **fields})).expect(200, 202)


async def with_calls(box, cell, count):
    async def has_them():
        found = await box.get(f"/executions/{cell['id']}")
        return len(found["function_calls"]) == count and found

    return await eventually(has_them)


async def audited(box, kind):
    page = (await box.api.request("GET", f"/v1/audit?session_id={box.id}&limit=1000")).expect(200)
    return [record for record in page["items"] if record["type"] == kind]
