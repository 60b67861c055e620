"""A plain client of one batch."""

from tests.support.client import eventually, printed

SLEEP = "import time; time.sleep(100)"


class Batch:
    def __init__(self, api, batch_id):
        self.api, self.id, self.path = api, batch_id, f"/v1/batches/{batch_id}"

    async def get(self, query=""):
        return (await self.api.request("GET", self.path + query)).expect(200)

    async def results(self, wait=True):
        items, after = [], 0
        while after is not None:
            page = await self.get(f"?wait={wait}&after={after}")
            items, after = items + page["items"], page["next"]
        return items

    async def printed(self):
        return [printed(result["outputs"]) for result in await self.results()]

    async def statuses(self):
        return [result["status"] for result in await self.results()]

    async def has_counts(self, **counts):
        async def has():
            return (await self.get("?limit=0"))["counts"] == counts

        await eventually(has, every_s=0.01)

    async def cancel(self):
        return (await self.api.request("POST", f"{self.path}/cancel")).expect(200)


def body_of(runs, **fields):
    return {"runs": [{"code": run} if isinstance(run, str) else run for run in runs], **fields}


async def submit(api, runs, headers=None, **fields):
    reply = await api.request("POST", "/v1/batches", body_of(runs, **fields), headers=headers)
    return Batch(api, reply.expect(202)["id"])


async def has_running(api, count, query=""):
    """Wait until so many cells have been sent to their sandboxes."""

    async def has():
        sessions = (await api.request("GET", f"/v1/sessions{query}")).expect(200)["items"]
        paths = (f"/v1/sessions/{session['id']}/executions" for session in sessions)
        pages = [(await api.request("GET", path)).json.get("items", []) for path in paths]
        return sum(cell["status"] == "running" for page in pages for cell in page) == count

    await eventually(has, every_s=0.01)
