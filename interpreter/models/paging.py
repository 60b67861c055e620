"""Pages of things in order of age. A cursor is the time at which the last one shown was made."""

from collections.abc import Callable, Iterable
from datetime import datetime
from itertools import islice
from typing import TypeVar

from interpreter.models.base import Item, Page

Thing = TypeVar("Thing")


def cursor_at(time: datetime) -> str:
    return repr(time.timestamp())


def by_age(
    in_order: Iterable[Thing],
    made_at: Callable[[Thing], datetime],
    view: Callable[[Thing], Item],
    after: float | None,
    limit: int,
    *,
    newest_first: bool = False,
) -> Page[Item]:
    sign = -1 if newest_first else 1
    rest = (thing for thing in in_order if after is None or sign * made_at(thing).timestamp() > sign * after)
    found = list(islice(rest, limit + 1))
    cursor = cursor_at(made_at(found[limit - 1])) if len(found) > limit else None
    return Page(items=list(map(view, found[:limit])), next=cursor)
