"""The items that describe a folder, as docs/reference/link.md has them, and the limits of an archive."""

from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field

from interpreter.common.limits import MIB

MAX_ENTRIES = 100_000
MAX_DEPTH = 100
MAX_BYTES = 64 * 1024 * MIB
MAX_PATH_BYTES = 4096
MAX_ALL_PATHS_BYTES = 16 * MIB
"""The size of all paths and links' targets together, which stay in memory until the archive ends."""
MAX_AT_ONCE = 4
"""The archives that one session or volume may have under way."""
_MAX_BATCH_ITEMS = 1000

_Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2})+$", max_length=2 * MAX_PATH_BYTES)]
Reason = Literal["unreadable", "gone", "special", "mount", "upload"]


def reading_limits() -> dict[str, int]:
    """Return the limits as the reader of a folder takes them."""
    return {
        "max_entries": MAX_ENTRIES,
        "max_depth": MAX_DEPTH,
        "max_bytes": MAX_BYTES,
        "max_path_bytes": MAX_PATH_BYTES,
        "max_all_paths_bytes": MAX_ALL_PATHS_BYTES,
    }


class Totals(BaseModel):
    """How much a folder held just before it was read."""

    entries: int = Field(ge=0, le=MAX_ENTRIES)
    size: int = Field(ge=0, le=MAX_BYTES)


class Named(BaseModel):
    """A name in the last folder of the depth above. Those at the top have the depth 0."""

    depth: int = Field(ge=0, lt=MAX_DEPTH)
    name: _Hex


class Entry(Named):
    """Something that can be put in an archive."""

    mode: int = Field(ge=0, le=0o7777)
    modified_s: int


class Directory(Entry):
    type: Literal["directory"]


class File(Entry):
    type: Literal["file"]
    size: int = Field(ge=0)


class Symlink(Entry):
    type: Literal["symlink"]
    target: _Hex


class LeftOut(Named):
    type: Literal["left_out"]
    why: Reason


class Data(BaseModel):
    """The next bytes of the batch's data belong to the last file."""

    type: Literal["data"]
    size: int = Field(gt=0)


class Changed(BaseModel):
    """The last file changed while it was read."""

    type: Literal["changed"]


Item = Annotated[Directory | File | Symlink | LeftOut | Data | Changed, Field(discriminator="type")]
Items = Annotated[list[Item], Field(max_length=_MAX_BATCH_ITEMS)]


class Batch(NamedTuple):
    items: list[Item]
    data: bytes


class BadItems(Exception):
    """Items that describe no real folder, or one that is past the limits. The message says how."""
