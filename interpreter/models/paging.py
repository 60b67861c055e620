"""Pagination by creation time. A cursor is the creation time of the last item shown."""

from collections.abc import Callable, Iterable
from datetime import datetime
from itertools import islice
from typing import TypeVar

from interpreter.models.base import Item, Page

Source = TypeVar("Source")


def cursor_at(time: datetime) -> str:
    """Return the cursor of the page that follows an item created at `time`."""
    return repr(time.timestamp())


def paginate(
    in_order: Iterable[Source],
    created_at_of: Callable[[Source], datetime],
    view: Callable[[Source], Item],
    after: float | None,
    limit: int,
    *,
    newest_first: bool = False,
) -> Page[Item]:
    """Return the page of up to `limit` items that follows the cursor `after`.

    `in_order` must already be sorted by creation time. `view` turns each of its entries into an item.
    """
    sign = -1 if newest_first else 1
    rest = (
        source
        for source in in_order
        if after is None or sign * created_at_of(source).timestamp() > sign * after
    )
    found = list(islice(rest, limit + 1))
    cursor = cursor_at(created_at_of(found[limit - 1])) if len(found) > limit else None
    return Page(items=list(map(view, found[:limit])), next=cursor)
