"""Finding an account in the sandbox's /etc/passwd and /etc/group.

The C library's own lookup would load whichever modules root has named in nsswitch.conf.
"""

import os
import stat
from contextlib import suppress

from ..user import Account

_MAX_BYTES = 1 << 20
_MAX_ID = 2**32 - 2


def _read(path: str) -> str:
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return file.read(_MAX_BYTES).decode(errors="replace").replace("\0", "")
    return ""


def _number(text: str) -> int | None:
    return (
        int(text) if text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _MAX_ID else None
    )


def _entries(text: str, length: int, id_fields: slice) -> list[list[str]]:
    lines = (line.split(":") for line in text.splitlines())
    return [
        fields for fields in lines if len(fields) == length and None not in map(_number, fields[id_fields])
    ]


def _find(entries: list[list[str]], wanted: str) -> list[str] | None:
    by_name = (fields for fields in entries if fields[0] == wanted)
    by_number = (fields for fields in entries if _number(fields[2]) == _number(wanted))
    return next(by_name, None) or next(by_number, None)


def parse(wanted: str, passwd: str, group: str) -> Account:
    """Return the account for `USER` or `USER:GROUP`, or raise `LookupError`. A number needs no entry."""
    name, _, group_name = wanted.partition(":")
    groups = _entries(group, 4, slice(2, 3))
    if found := _find(_entries(passwd, 7, slice(2, 4)), name):
        others = [int(fields[2]) for fields in groups if found[0] in fields[3].split(",")]
        account = Account(found[0], int(found[2]), int(found[3]), found[5] or "/", others)
    elif (uid := _number(name)) is not None:
        account = Account(name, uid, 0, "/", [])
    else:
        raise LookupError(f"there is no user {name!r} in /etc/passwd")
    if not group_name:
        return account
    found = _find(groups, group_name)
    if (gid := _number(found[2] if found else group_name)) is None:
        raise LookupError(f"there is no group {group_name!r} in /etc/group")
    return account._replace(gid=gid, groups=[])


def give_homes() -> None:
    """Give each account its folder in /home. An imported image's files have lost their owners."""
    for _, _, uid, gid, _, home, _ in _entries(_read("/etc/passwd"), 7, slice(2, 4)):
        if os.path.dirname(home) == "/home" and not os.path.islink(home):
            with suppress(OSError):
                os.chown(home, int(uid), int(gid))


def look_up(wanted: str) -> Account:
    return parse(wanted, _read("/etc/passwd"), _read("/etc/group"))
