"""Opens, lists, types into, resizes and closes a session's terminals, for every front door."""

import asyncio
import re
import shlex
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from interpreter.common import limits
from interpreter.common.clock import now
from interpreter.errors import Forbidden, NotFound, RequestError, TooLarge, TooMany
from interpreter.models import CommandRequest
from interpreter.models.terminals import EndReason, Terminal, TerminalRequest, TerminalSize
from interpreter.policy.roles import Principal
from interpreter.sandbox import terminal_calls
from interpreter.sessions import notes
from interpreter.sessions.control.terminal_endings import end_terminal
from interpreter.sessions.enforcement.screening import Submission
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.terminals import StoredTerminal
from interpreter.sessions.terminals.access import TerminalAccess, terminal_ended
from interpreter.sessions.terminals.viewer import Viewer

_LINE_END = re.compile(r"[\r\n\x03]")
_MAX_TYPED_CHARS = 4096


class Terminals:
    """A session's terminals. Each method takes a terminal's id or its name."""

    def __init__(self, context: SessionContext, access: TerminalAccess) -> None:
        self._context, self._record, self._log = context, context.record, context.log
        self._access = access
        self._one_at_a_time = asyncio.Lock()
        self._typists: dict[str, set[str]] = {}
        """The ids of the tokens that the audit log has as using each terminal."""
        self._enforcement: asyncio.Task[None] | None = None
        self.viewers = 0

    @property
    def are_allowed(self) -> bool:
        """Whether the project's policy lets the session have terminals."""
        return self._access.is_allowed

    def list(self) -> list[Terminal]:
        """List the running terminals and the last few that have ended, oldest first. This wakes nothing."""
        self._record.require_open()
        return [terminal.view() for terminal in self._record.terminals.values()]

    def get(self, id_or_name: str) -> Terminal:
        return self._find(id_or_name).view()

    def _find(self, id_or_name: str) -> StoredTerminal:
        self._record.require_open()
        for terminal in reversed(self._record.terminals.values()):
            if id_or_name.lower() == terminal.id or id_or_name == terminal.name:
                return terminal
        raise NotFound("terminal_not_found", f"The session has no terminal {id_or_name[:128]!r}.")

    def _running(self) -> Sequence[StoredTerminal]:
        return [terminal for terminal in self._record.terminals.values() if terminal.is_running]

    # Opening

    async def open(
        self, principal: Principal, request: TerminalRequest, key: str | None = None
    ) -> tuple[Terminal, bool]:
        """Open a terminal, or find the running one of that name. Return it, and whether it is new.

        `key` is the client's Idempotency-Key. The opening goes on if the client leaves.
        """
        principal.require("run")
        keyed = IdempotencyKey.of(key, request)
        opening = self._open(principal, request, keyed.name_for_session(self._record.id) if keyed else None)
        return await asyncio.shield(self._context.background.spawn(opening))

    async def _open(
        self, principal: Principal, request: TerminalRequest, retry_name: str | None
    ) -> tuple[Terminal, bool]:
        async with self._one_at_a_time:
            self._context.require_usable()
            self._access.require_allowed()
            for terminal in self._record.terminals.values():
                is_retry = retry_name and terminal.retry_name == retry_name
                if is_retry or (request.name and terminal.name == request.name and terminal.is_running):
                    return terminal.view(), False
            if len(self._running()) >= limits.MAX_TERMINALS:
                message = f"The session has {limits.MAX_TERMINALS} terminals running. Close one first."
                raise TooMany("too_many_terminals", message, retry_after_s=1)
            self._access.project.enforce_rate_limit("executions_per_minute")
            self._log.require_writable()
            terminal = StoredTerminal(
                id=str(uuid.uuid4()),
                session_id=self._record.id,
                retry_name=retry_name,
                created_at=now(),
                last_activity=now(),
                **request.model_dump(include={"name", "argv", "rows", "cols"}),
            )
            await self._screen(principal, terminal, request)
            await self._start(principal, terminal, request)
            return terminal.view(), True

    async def _screen(self, principal: Principal, terminal: StoredTerminal, request: TerminalRequest) -> None:
        """Have the guards see the program that was asked for. A terminal cannot wait for an approver."""
        if request.argv is None:
            return
        command = CommandRequest(argv=request.argv, cwd=request.cwd, env=request.env)
        project, text = self._access.project, Submission.of_command(principal, command, None).text
        facts = {"execution_id": terminal.id, "session_id": self._record.id, "project_id": project.id}
        verdict = await project.guards.screen(text, facts | {"kind": "terminal", "language": ""})
        if verdict.action != "allow":
            self._audit("terminal_rejected", principal, terminal)
            await self._log.commit()
            raise Forbidden("terminal_rejected", notes.rejected(verdict.reason))

    def _audit(self, kind: str, principal: Principal, terminal: StoredTerminal) -> None:
        is_kept = terminal.argv and not self._record.is_ephemeral
        facts = {"code": shlex.join(terminal.argv or ())} if is_kept else {}
        self._log.audit(kind, terminal_id=terminal.id, actor=principal.actor, **facts)

    async def _start(self, principal: Principal, terminal: StoredTerminal, request: TerminalRequest) -> None:
        """Store the terminal and its audit record, and only then start its process."""
        terminals = self._record.terminals
        async with self._access.borrow(None, changes="memory") as supervisor:
            ended = [other.id for other in terminals.values() if not other.is_running]
            for terminal_id in ended[: -limits.KEPT_ENDED_TERMINALS]:
                self._forget(terminal_id)
            terminals[terminal.id], self._typists[terminal.id] = terminal, {principal.token_id}
            self._audit("terminal_opened", principal, terminal)
            try:
                await self._log.commit()
                terminal.pid = await terminal_calls.open_terminal(
                    supervisor, terminal.id, request, self._record.granted_env, terminals
                )
            except BaseException:
                end_terminal(self._log, terminal, "start_failed")
                self._forget(terminal.id)
                raise
        self._log.save()
        await self._log.commit()

    def _forget(self, terminal_id: str) -> None:
        self._record.terminals.pop(terminal_id, None)
        self._typists.pop(terminal_id, None)
        self._access.typed.pop(terminal_id, None)
        self._log.save()

    # Using

    def _usable(self, principal: Principal, id_or_name: str) -> StoredTerminal:
        principal.require("run")
        terminal = self._find(id_or_name)
        self._access.require_allowed()
        if not terminal.is_running:
            raise terminal_ended()
        return terminal

    async def write(self, principal: Principal, id_or_name: str, data: bytes) -> None:
        """Type into a terminal, waking its session. Await one write before the next, to keep their order."""
        terminal = self._usable(principal, id_or_name)
        if len(data) > limits.MAX_TERMINAL_INPUT_BYTES:
            message = f"A terminal takes up to {limits.MAX_TERMINAL_INPUT_BYTES:,} bytes at once. Split it."
            raise TooLarge("terminal_input_too_large", message)
        if principal.token_id not in (typists := self._typists.setdefault(terminal.id, set())):
            self._log.require_writable()
            self._log.audit("terminal_joined", terminal_id=terminal.id, actor=principal.actor)
            await self._log.commit()
            typists.add(principal.token_id)
        async with self._access.borrow(terminal, changes="memory") as supervisor:
            # The policy may have changed while the session woke.
            self._access.require_allowed()
            if self._access.masks:
                typed = self._access.typed.get(terminal.id, "") + data.decode(errors="replace")
                self._access.typed[terminal.id] = _LINE_END.split(typed[-_MAX_TYPED_CHARS:])[-1]
            await terminal_calls.write(supervisor, terminal.id, data)
        terminal.last_activity = now()

    async def resize(self, principal: Principal, id_or_name: str, size: TerminalSize) -> Terminal:
        """Change a terminal's size, and signal its programs."""
        terminal = self._usable(principal, id_or_name)
        if (terminal.rows, terminal.cols) != (size.rows, size.cols):
            async with self._access.borrow(terminal, changes="memory") as supervisor:
                await terminal_calls.resize(supervisor, terminal.id, size.rows, size.cols)
            terminal.rows, terminal.cols = size.rows, size.cols
            self._log.save()
        return terminal.view()

    @asynccontextmanager
    async def attach(
        self, principal: Principal, id_or_name: str, after: int = 0, *, wake: bool = True
    ) -> AsyncIterator[Viewer]:
        """Watch a terminal from a position, or from the start of its scrollback.

        Without `wake`, a hibernated session stays so, and the viewer waits for something else to wake it.
        """
        principal.require("read")
        terminal = self._find(id_or_name)
        self._access.require_allowed()
        if self.viewers >= limits.MAX_TERMINAL_VIEWERS:
            message = f"The session's terminals have {limits.MAX_TERMINAL_VIEWERS} clients. Close one first."
            raise TooMany("too_many_subscribers", message, retry_after_s=1)
        viewer = Viewer(self._context, self._access, terminal, after)
        self.viewers += 1
        try:
            with self._log.subscription():
                await viewer.connect(wake=wake)
                yield viewer
        finally:
            self.viewers -= 1
            viewer.disconnect()

    # Closing

    async def close(self, principal: Principal, id_or_name: str) -> None:
        """End a terminal's processes, if it has any, and remove it from the list."""
        principal.require("run")
        terminal = self._find(id_or_name)

        async def finish() -> None:
            await self._end(terminal, "deleted", principal)
            self._forget(terminal.id)
            await self._log.commit()

        await asyncio.shield(self._context.background.spawn(finish()))

    async def _end(self, terminal: StoredTerminal, reason: EndReason, principal: Principal | None) -> None:
        if not terminal.is_running:
            return
        terminal.closing = reason, principal.actor if principal else None
        try:
            async with self._access.borrow(terminal, changes="memory") as supervisor:
                exit_code = await terminal_calls.close(supervisor, terminal.id)
                end_terminal(self._log, terminal, reason, exit_code)
        except RequestError as error:
            if error.code != "terminal_ended":
                raise
        finally:
            terminal.closing = None

    def enforce_policy(self) -> None:
        """Start to close the terminals if the policy has stopped allowing them. Asleep, they can wait."""
        is_due = self._record.state == "running" and self._running() and not self._access.is_allowed
        if is_due and (self._enforcement is None or self._enforcement.done()):
            self._enforcement = self._context.background.spawn(self._close_for_policy())

    async def _close_for_policy(self) -> None:
        # What fails now is tried again at the next check.
        with suppress(RequestError):
            for terminal in self._running():
                await self._end(terminal, "policy", None)
