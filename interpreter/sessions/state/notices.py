"""Losses that happened between jobs, kept until a result can tell each client of them.

An audience is whoever must be told: a kernel's API clients (its id), its notebooks, or those who run
commands. A notebook and a model that share a kernel are each told once.

Requests for files and for copies have no result to carry a note. The first of each after a loss is refused
with that note instead, unless a job's result has told of the loss by then.
"""

from collections.abc import Container
from typing import Self

from pydantic import BaseModel, RootModel

from interpreter.errors import Conflict

COMMANDS_AUDIENCE = "commands"
FILES_AUDIENCE = "files"
COPIES_AUDIENCE = "copies"
RETRIES_AUDIENCE = "retries"
"""Keyed jobs that a node which has died may have run already."""
_MAX_PER_AUDIENCE = 5


def notebook_audience(kernel_id: str) -> str:
    return f"{kernel_id}/jupyter"


class LossNotice(BaseModel):
    """A note on something that was lost while no job was running."""

    note: str
    state_lost: bool
    files_lost: bool = False


class PendingNotices(RootModel[dict[str, list[LossNotice]]]):
    """The notices that each audience has yet to see."""

    root: dict[str, list[LossNotice]] = {}

    def knows(self, audience: str) -> bool:
        """Whether this audience has had a result, or has a notice waiting."""
        return audience in self.root

    def peek(self, audience: str) -> list[LossNotice]:
        return self.root.get(audience, [])

    def take(self, audience: str) -> list[LossNotice]:
        """Return an audience's notices for a job's result, and count them as seen."""
        notices, self.root[audience] = self.peek(audience), []
        for refused in (FILES_AUDIENCE, COPIES_AUDIENCE, RETRIES_AUDIENCE):
            if any(notice in notices for notice in self.peek(refused)):
                self.remove_audience(refused)
        return notices

    def refuse_once(self, audience: str) -> None:
        """Raise an audience's notices as an error, if it has any, and count them as seen."""
        if notices := self.root.pop(audience, None):
            told = " ".join(notice.note for notice in notices)
            raise Conflict("sandbox_lost", f"{told} Send the request again to go on from there.")

    def add(self, audience: str, notice: LossNotice) -> None:
        """Queue a notice. When there are too many, those about lost variables are kept."""
        notices = [*(known for known in self.peek(audience) if known != notice), notice]
        self.root[audience] = sorted(notices, key=lambda known: known.state_lost)[-_MAX_PER_AUDIENCE:]

    def drop_outdated(self, *audiences: str) -> None:
        """Drop the notices that a new loss of variables makes untrue. Those about lost files still hold."""
        for audience in audiences:
            self.root[audience] = [notice for notice in self.peek(audience) if notice.files_lost]

    def remove_audience(self, audience: str) -> None:
        self.root.pop(audience, None)

    def reset_to(self, earlier: Self) -> None:
        self.root = earlier.copy_of().root

    def copy_of(self, audiences: Container[str] | None = None) -> Self:
        """Return an independent copy, of all audiences or only of these."""
        return type(self)(
            {key: [*notices] for key, notices in self.root.items() if audiences is None or key in audiences}
        )
