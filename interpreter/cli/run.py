import asyncio
import os
import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO
from urllib.parse import quote

import typer

from interpreter.cli.shared import Token, Url, connect, defuse, say
from interpreter.errors import NotFound, RequestError, SetupError
from interpreter.limits import MAX_CODE_CHARS

if TYPE_CHECKING:
    from interpreter.client.connection import Connection

# As timeout(1) and shells report these.
_EXIT_STATUS = {"ok": 0, "error": 1, "timeout": 124, "interrupted": 130, "cancelled": 130, "killed": 137}
_SCRIPT_NAME = re.compile(r"[\w ./~-]+\.(py|sh|bash)", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def run(
    source: Annotated[str | None, typer.Argument(help="A file, code, or - for standard input.")] = None,
    code: Annotated[
        str | None, typer.Option("--code", "-c", help="Code, never taken for a file's name.")
    ] = None,
    session: Annotated[
        str | None, typer.Option("--session", "-s", help="Keep state in this session, made if need be.")
    ] = None,
    language: Annotated[
        str | None, typer.Option("--language", "-l", show_default="by suffix, or python")
    ] = None,
    image: str | None = None,
    timeout: Annotated[float | None, typer.Option(help="In seconds.")] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Run code on a server, streaming its output. Exits 0, 1 (error), 124 (timeout), 130 or 137 (stopped)."""
    if (source is None) == (code is None):
        raise SetupError("Give a file, some code, or - for standard input, and only one of them.")
    if source is not None:
        code, is_shell = _read(source)
        language = language or ("bash" if is_shell else None)

    async def run_on_server() -> str:
        async with connect(url, token) as server:
            request = {"code": code, "language": language, "timeout_s": timeout}
            if session is None:
                return await _stream(server, "/v1/run", {**request, "image": image})
            return await _stream(
                server, f"/v1/sessions/{await _session_id(server, session, image)}/executions", request
            )

    raise typer.Exit(_EXIT_STATUS.get(asyncio.run(run_on_server()), 1))


def _read(source: str) -> tuple[str, bool]:
    """The code, and whether it came from a shell script."""
    # Not Path.exists, which raises for code that is too long to be a name.
    if source != "-" and not os.path.exists(source):  # noqa: PTH110
        if _SCRIPT_NAME.fullmatch(source) and not source.startswith("import "):
            raise SetupError(f"There is no file {source}. If that is code, pass it with -c.")
        return source, False
    try:
        with open(0 if source == "-" else source, encoding="utf-8-sig") as file:  # noqa: PTH123
            code = file.read(MAX_CODE_CHARS + 1)
    except UnicodeDecodeError as error:
        raise SetupError(
            f"{source} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8."
        ) from None
    return code, Path(source).suffix.lower() in (".sh", ".bash")


async def _session_id(server: "Connection", id_or_name: str, image: str | None) -> str:
    try:
        found = await server.call("GET", f"/v1/sessions/{quote(id_or_name, safe='')}")
    except RequestError as error:
        if error.status != NotFound.status:
            raise
    else:
        if found["id"] == id_or_name or found["state"] == "closed":
            return str(found["id"])
    return str((await server.call("POST", "/v1/sessions", {"name": id_or_name, "image": image}))["id"])


async def _stream(server: "Connection", path: str, request: dict[str, Any]) -> str:
    async with server.stream(path, request) as (execution, events):
        cancellations = []

        def cancel() -> None:
            cancellations.append(asyncio.create_task(server.call("POST", f"{execution}/cancel")))
            asyncio.get_running_loop().remove_signal_handler(signal.SIGINT)

        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, cancel)
        async for event in events:
            if event["type"] == "output":
                _show(event["output"])
            elif event["type"] == "finished":
                for note in event["notes"]:
                    say(f"[{note}]")
                await asyncio.gather(*cancellations)
                return str(event["status"])
    raise SetupError(f"The stream ended early. The result is at {execution}.")


def _show(output: dict[str, Any]) -> None:
    if output["output_type"] == "stream":
        _write(sys.stderr if output["name"] == "stderr" else sys.stdout, output["text"])
    elif output["output_type"] == "error":
        traceback = "\n".join(output["traceback"]) + "\n"
        _write(sys.stderr, traceback if sys.stderr.isatty() else _COLOUR.sub("", traceback))
    else:
        _write(sys.stdout, output["data"].get("text/plain", f"[{', '.join(output['data'])}]") + "\n")


def _write(stream: TextIO, text: str) -> None:
    stream.write(defuse(text) if stream.isatty() else text)
    stream.flush()
