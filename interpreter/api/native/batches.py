"""Routes for batches of runs."""

from pydantic import Field

from interpreter import models
from interpreter.api.native.sessions import ProjectQuery
from interpreter.api.routing import AgePaging, JsonReply, Query, RequestHeaders, Routes
from interpreter.common import limits
from interpreter.models import BatchRequest, Page
from interpreter.policy.roles import Principal
from interpreter.sessions.manager import SessionManager

routes = Routes()
_BATCH = "/v1/batches/{batch_id}"


class BatchesQuery(AgePaging, ProjectQuery):
    """The query of a project's list of batches."""


class BatchQuery(Query):
    """The query of a batch and a page of its results."""

    wait: bool = False
    """Wait until the batch has ended."""
    after: int = Field(0, ge=0, le=limits.MAX_BATCH_RUNS)
    """The `next` of the page before, which is the number of runs to skip."""
    limit: int = Field(100, ge=0, le=limits.MAX_PAGE_ITEMS)
    """The most results to give. With 0, only the state and the counts are read."""


@routes.add("POST", "/v1/batches", "run", {202: models.Batch})
async def create_batch(
    manager: SessionManager, principal: Principal, body: BatchRequest, headers: RequestHeaders
) -> JsonReply:
    """Run many programs, each in a fresh sandbox. The batch goes on without its client."""
    batch = await manager.batches.submitter.submit(principal, body, headers.idempotency_key)
    return JsonReply(await manager.batches.catalog.view(batch), 202, f"/v1/batches/{batch.id}")


@routes.add("GET", "/v1/batches", "read", {200: Page[models.Batch]})
async def list_batches(manager: SessionManager, principal: Principal, query: BatchesQuery) -> JsonReply:
    """List a project's batches, oldest first."""
    principal = query.apply(manager, principal)
    return JsonReply(await manager.batches.catalog.page(principal, query.after, query.limit))


@routes.add("GET", _BATCH, "read", {200: models.BatchPage})
async def get_batch(
    manager: SessionManager, principal: Principal, batch_id: str, query: BatchQuery
) -> JsonReply:
    """Get a batch with a page of its results, as it stands or once it has ended."""
    catalog = manager.batches.catalog
    batch = catalog.find(principal, batch_id)
    if query.wait:
        batch = await catalog.wait(batch)
    return JsonReply(await catalog.results(batch, query.after, query.limit))


@routes.add("POST", _BATCH + "/cancel", "run", {200: models.Batch})
async def cancel_batch(manager: SessionManager, principal: Principal, batch_id: str) -> JsonReply:
    """Stop a batch's runs, and keep its results so far. One that has ended is returned as it is."""
    batches = manager.batches
    batch = await batches.cancel(principal, batches.catalog.find(principal, batch_id))
    return JsonReply(await batches.catalog.view(batch))


@routes.add("DELETE", _BATCH, "run", {204: None})
async def delete_batch(manager: SessionManager, principal: Principal, batch_id: str) -> None:
    """Delete a batch and its results. One that is running is cancelled first."""
    await manager.batches.delete(principal, manager.batches.catalog.find(principal, batch_id))
