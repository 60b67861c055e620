"""Whom a request is for: a user of Open WebUI in one of their chats, with a session and a working folder."""

import asyncio
import hashlib
import posixpath
import re
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tornado.httputil import HTTPHeaders

from interpreter.common import limits
from interpreter.common.file_errors import check_path
from interpreter.errors import Invalid, NotFound
from interpreter.models import SessionRequest, SessionUpdate
from interpreter.policy.roles import Principal
from interpreter.sessions.manager import SessionManager
from interpreter.sessions.session import Session

HOME = "/workspace"
MAX_ID_CHARS = 256
MAX_REMEMBERED_FOLDERS = 32
"""The chats of one session whose working folder is kept. The one that changed it longest ago gives way."""
_PLAIN_ID = re.compile(r"[A-Za-z0-9_.@-]{1,48}")
_FOLDER_KEY = "open_webui_cwd:"
_metadata_locks: WeakKeyDictionary[Session, asyncio.Lock] = WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class UserPrincipal(Principal):
    """Open WebUI's token, acting for one of its users."""

    user: str
    chat: str | None

    @property
    def actor(self) -> dict[str, str | None]:
        return {**super().actor, "user": self.user, "chat": self.chat}

    @property
    def account(self) -> str:
        return f"chat:{self.user}"


def _in_name(identifier: str) -> str:
    """Shorten an id for use in a name. No two ids give the same text, and none has a colon."""
    if _PLAIN_ID.fullmatch(identifier):
        return identifier
    return f"~{hashlib.sha256(identifier.encode()).hexdigest()[:40]}"


def session_name(user: str, chat: str | None) -> str:
    """Return the name of a user's session, or of the one for a chat of theirs."""
    return ":".join(["open-webui", *map(_in_name, filter(None, (user, chat)))])


def _header(headers: HTTPHeaders, name: str) -> str | None:
    values = headers.get_list(name)
    if len(values) > 1 or any(len(value) > MAX_ID_CHARS for value in values):
        raise Invalid("invalid_request", f"Send {name} once, with up to {MAX_ID_CHARS} characters.")
    return (values[0] or None) if values else None


def acting_for(principal: Principal, headers: HTTPHeaders, scope: str) -> UserPrincipal:
    """Add the user and the chat that the headers name. Refuse if they do not say which session is meant."""
    user, chat = _header(headers, "X-User-Id"), _header(headers, "X-Session-Id")
    if user is None:
        message = (
            "The header X-User-Id is missing. Open WebUI sends it only for a terminal that is set up in its "
            "admin settings, and not for one in a user's own."
        )
        raise Invalid("user_missing", message)
    if scope == "chat" and chat is None:
        message = (
            "Each chat has its own sandbox here, and this request names none in X-Session-Id. "
            "In a new chat, send a message first."
        )
        raise Invalid("chat_missing", message)
    return UserPrincipal(**vars(principal), user=user, chat=chat)


def absolute(path: str, folder: str = HOME) -> str:
    """Resolve a path against a folder. `..` is taken by its spelling, as Open Terminal takes it."""
    if path == "~" or path.startswith("~/"):
        path = HOME + path[1:]
    check_path(resolved := "/" + posixpath.normpath(posixpath.join(folder, path)).lstrip("/"))
    return resolved


def not_found(what: str, path: str) -> NotFound:
    return NotFound("file_not_found", f"There is no {what} {path[:200]!r}.")


class Caller:
    """A user's way to their session. That is made only once they need it, so to open a chat costs nothing."""

    def __init__(self, manager: SessionManager, principal: UserPrincipal, scope: str) -> None:
        self.principal, self._manager = principal, manager
        self._owner = {"open_webui_user": principal.user}
        if scope == "chat" and principal.chat:
            self._owner["open_webui_chat"] = principal.chat
        self._name = session_name(principal.user, self._owner.get("open_webui_chat"))
        self.chat_key = _in_name(principal.chat) if principal.chat else ""
        """The chat's id in a form that fits in a name, or nothing if the request names no chat."""
        self._folder_key = _FOLDER_KEY + self.chat_key
        self.session: Session | None = None

    async def look_up(self) -> None:
        """Find the session, if there is one. In a cluster, this sends the request on to its node."""
        for session in await self._manager.directory.find_in_project(self.principal, name=self._name):
            await session.has_started.wait()
            if session.record.state != "closed":
                self.session = session

    async def open(self) -> Session:
        """Return the session, and make it if need be. In a cluster, do this before reading an upload."""
        if self.session is None:
            request = SessionRequest(name=self._name, metadata={**self._owner})
            self.session, _ = await self._manager.creator.create(self.principal, request)
        return self.session

    async def open_to_read(self, what: str, path: str) -> Session:
        """Return the session as `open` does, but make none only to find that its workspace is empty."""
        if self.session is None and path.startswith(f"{HOME}/"):
            raise not_found(what, path)
        return await self.open()

    @property
    def cwd(self) -> str:
        """The chat's working folder, which is kept in the session's metadata."""
        folder = self.session.record.metadata.get(self._folder_key) if self.session else None
        return folder if isinstance(folder, str) else HOME

    def resolve(self, path: str) -> str:
        return absolute(path, self.cwd)

    async def change_folder(self, folder: str) -> None:
        """Store the chat's working folder. A request that names no chat has none."""
        if not self.chat_key or folder == self.cwd:
            return
        if len(folder) > limits.MAX_METADATA_CHARS:
            message = f"A working folder's path may have {limits.MAX_METADATA_CHARS} characters."
            raise Invalid("invalid_path", message)
        session = await self.open()
        async with _metadata_locks.setdefault(session, asyncio.Lock()):
            metadata = {k: v for k, v in session.record.metadata.items() if k != self._folder_key}
            metadata |= {} if folder == HOME else {self._folder_key: folder}
            folders = [key for key in metadata if key.startswith(_FOLDER_KEY)]
            excess = max(
                len(folders) - MAX_REMEMBERED_FOLDERS, len(metadata) - limits.MAX_METADATA_ENTRIES, 0
            )
            for key in folders[:excess]:
                del metadata[key]
            await session.updater.update(self.principal, SessionUpdate(metadata=metadata))
