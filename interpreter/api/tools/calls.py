"""Tool calls: running one in a session, and turning what the model got wrong into its result."""

import asyncio
from collections.abc import Awaitable

from interpreter.api.tools import catalog
from interpreter.api.tools.context import with_notices
from interpreter.api.tools.file_tools import FileTools
from interpreter.api.tools.job_tools import JobTools
from interpreter.errors import BadGateway, ClusterUnavailable, RequestError
from interpreter.models import ToolResult
from interpreter.sessions.state.coordinator import SessionMoving

# A model asks for the link straight after it has started the server.
_PORT_WAIT_S, _PORT_RETRY_S = 3, 0.1


async def errors_as_results(call: Awaitable[ToolResult]) -> ToolResult:
    """Await a tool call, and turn a request error into an error result for the model to read.

    A shutdown, a move or a cluster's outage is raised instead, as the client's retry will get past it.
    """
    try:
        return await call
    except RequestError as error:
        if error.code == "shutting_down" or isinstance(error, SessionMoving | ClusterUnavailable):
            raise
        return ToolResult(text=error.message, is_error=True)


class ToolCall(JobTools, FileTools):
    """One tool call in one session. The tool `name` is run by the method `_name`."""

    async def run(self, arguments: catalog.Arguments) -> ToolResult:
        result: ToolResult = await getattr(self, f"_{arguments.name}")(arguments)
        return result

    async def _preview_port(self, arguments: catalog.PreviewPort) -> ToolResult:
        ports, port = self.session.ports, arguments.port
        ports.require_exposable(port)
        give_up_at = asyncio.get_running_loop().time() + _PORT_WAIT_S
        while not await self._is_listening(port):
            if asyncio.get_running_loop().time() >= give_up_at:
                message = (
                    f"Nothing listens on port {port} of localhost. Start the server with run_command and "
                    "background, or see in its output why it has not started."
                )
                raise BadGateway("port_closed", message)
            await asyncio.sleep(_PORT_RETRY_S)
        link = self.links.to_port(self.session, port, None)
        await ports.record_link(self.principal, port, link.expires_at)
        notice = f"Anyone with the link can open it, until {link.expires_at:%Y-%m-%d %H:%M} UTC"
        return ToolResult(text=with_notices(f"Port {port} is at {link.url}", notice), port_link=link)

    async def _is_listening(self, port: int) -> bool:
        try:
            async with self.session.ports.connect(port):
                return True
        except BadGateway:
            return False
