"""Has functions' schemas and their calls' arguments checked, off the server's main thread."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from interpreter.common.tasks import in_thread
from interpreter.common.turns import Turns
from interpreter.errors import TooMany
from interpreter.models import FunctionDeclaration

_MOST_AT_ONCE = 16
# Threads of their own, which projects share by turns, so that slow checks hold up no one else.
_threads = ThreadPoolExecutor(_MOST_AT_ONCE, "argument-checks")
_turns = Turns(2, ceiling=_MOST_AT_ONCE, refusal=lambda _: TooMany("server_busy", "Try again."))


async def require_usable_schemas(project_id: str, functions: Sequence[FunctionDeclaration]) -> None:
    """Raise `Invalid` if a function's schema is not one that arguments can be checked against."""

    def check() -> None:
        # Imported late, as jsonschema takes seconds to load where JupyterLab's packages are installed.
        from interpreter.sessions import schema_checks

        schema_checks.require_usable(functions)

    async with _turns.slot(project_id, None):
        await in_thread(check, threads=_threads)


async def problem_with(
    project_id: str, arguments: dict[str, Any], function: FunctionDeclaration
) -> str | None:
    """Say why a call's arguments cannot be passed on, or return None if they can."""

    def check() -> str | None:
        from interpreter.sessions import schema_checks

        return schema_checks.problem_with(arguments, function)

    async with _turns.slot(project_id, None):
        return await in_thread(check, threads=_threads)
