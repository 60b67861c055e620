from tests.support.client import Box, eventually

KEYED = {"Idempotency-Key": "one"}


def through(node, box):
    """The same session, reached through another node."""
    return Box(node.api, box.session)


async def drain(through_node, name):
    return (await through_node.api.request("POST", f"/v1/nodes/{name}/drain")).expect(200)


async def listed(node, path="/v1/sessions"):
    return (await node.api.request("GET", path)).expect(200)["items"]


def is_unavailable(response):
    return response.status == 503 and int(response.headers["Retry-After"]) > 0


async def saved(box):
    """Wait for an autosave of all that the session has done so far."""
    since = (await box.get())["last_activity"]

    async def is_saved():
        return ((await box.get())["saved_at"] or "") > since

    await eventually(is_saved)
