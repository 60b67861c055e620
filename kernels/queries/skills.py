"""Finds agent skills: folders with a SKILL.md, whose front matter has a description."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any
from urllib.parse import quote

from ..files.names import escape
from . import Refusal

Json = dict[str, Any]
_FILE = "SKILL.md"
_MAX_SKILLS, _MAX_CHARS, _MAX_FIELD_CHARS = 200, 1_000_000, 1024
_MAX_RESOURCES, _MAX_RESOURCE_DEPTH = 50, 4
_FRONT_MATTER = re.compile(r"---\n(.*?)\n---[^\n]*(.*)", re.DOTALL)
# A key with its value, and the indented lines that go on with it.
_FIELD = re.compile(r"^(\w+):(.*)((?:\n[ \t].*)*)", re.MULTILINE)


def parse(text: str) -> tuple[dict[str, str], str]:
    """Split a skill into its front matter's plain fields and its body. Not every image has a YAML parser."""
    if not (parts := _FRONT_MATTER.match(text)):
        return {}, text.strip()
    fields = {}
    for key, first, rest in _FIELD.findall(parts[1]):
        first, more = first.strip(), [line.strip() for line in rest.split("\n")[1:]]
        if first.rstrip("+-") in ("|", ">"):
            fields[key] = ("\n" if first[0] == "|" else " ").join(more)
        else:
            fields[key] = " ".join([first, *more]).strip().strip("\"'")
    return {key: value.strip()[:_MAX_FIELD_CHARS] for key, value in fields.items()}, parts[2].strip()


def _visible(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []


def _skills(folders: list[str]) -> Iterator[tuple[Json, str, str]]:
    """Yield each skill's summary, body and folder. Of two with one name, the first counts."""
    seen = set()
    for folder in (os.path.join(parent, name) for parent in folders for name in _visible(parent)):
        if not os.path.isfile(location := os.path.join(folder, _FILE)):
            continue
        with suppress(OSError, UnicodeDecodeError), open(location, encoding="utf-8") as file:
            fields, body = parse(file.read(_MAX_CHARS))
            name = fields.get("name") or escape(os.path.basename(folder))
            if fields.get("description") and name not in seen:
                seen.add(name)
                summary = {
                    "id": f"terminal:{quote(name, safe='')}",
                    "name": name,
                    "location": escape(location),
                }
                summary |= {"description": fields["description"], "scope": "global", "source": "terminal"}
                yield summary, body, folder


def _resources(folder: str, depth: int = 1) -> Iterator[str]:
    for name in _visible(folder):
        if not os.path.isdir(path := os.path.join(folder, name)):
            yield from [escape(name)] * (name != _FILE)
        elif depth < _MAX_RESOURCE_DEPTH:
            yield from (f"{escape(name)}/{below}" for below in _resources(path, depth + 1))


def list_skills(folders: list[str]) -> Json:
    return {"skills": [summary for summary, _, _ in islice(_skills(folders), _MAX_SKILLS)]}


def read_skill(folders: list[str], skill: str) -> Json:
    """Return a skill with its body, and the names of the other files in its folder."""
    for summary, body, folder in _skills(folders):
        if summary["name"] == skill:
            return summary | {"content": body, "resources": list(islice(_resources(folder), _MAX_RESOURCES))}
    raise Refusal("ENOENT", "There is no such skill")
