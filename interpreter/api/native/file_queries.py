"""The queries of the routes for files, whether those are a session's or a volume's."""

from pydantic import Field

from interpreter.api.routing import Query
from interpreter.common.limits import MAX_PAGE_ITEMS


class PathQuery(Query):
    """The query of a request for one folder."""

    path: str = ""
    """Relative to the top, which is the default: the workspace or the volume. In a session, also absolute."""


class ListingQuery(PathQuery):
    """The query of a folder's listing."""

    after: str = Field("", max_length=1024)
    limit: int = Field(MAX_PAGE_ITEMS, ge=1, le=MAX_PAGE_ITEMS)


class DeleteQuery(Query):
    """The query of a deletion."""

    recursive: bool = False
    """Whether to delete a folder with all that is in it. Links in it are deleted, and never followed."""
