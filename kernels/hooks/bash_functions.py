"""Runs a bash script from a cell, and gives it the cell's awaitable functions as bash functions.

A call writes its argument to a file, names itself on a FIFO that the cell reads, and waits on a FIFO of its
own. So it starts no interpreter, and calls in the background reach the caller together.
"""

import asyncio
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

Functions = Mapping[str, Callable[..., Awaitable[Any]]]
# A subshell, so that its pid names the call. `command` gets past a function that has a program's name.
_FUNCTION = """() {{ (
    call={folder}/$BASHPID
    command printf %s "${{1-}}" >|"$call.in" && command mkfifo "$call.done" || command exit
    {{ command echo "$BASHPID {name}" >>{folder}/calls; IFS= command read -r status; }} <>"$call.done"
    if [[ $status == 0 ]]; then command cat "$call.out"; else command cat "$call.out" >&2; fi
    command rm "$call.in" "$call.out" "$call.done"
    command exit "$status"
) }}"""


async def _call(function: Callable[..., Awaitable[Any]], name: str, argument: bytes) -> str:
    try:
        arguments = json.loads(argument.strip() or "{}")
    except ValueError as error:
        raise TypeError(f"{name}: its argument is not JSON: {error}.") from None
    if not isinstance(arguments, dict):
        raise TypeError(f"""{name}: its argument must be a JSON object, such as '{{"key": "value"}}'.""")
    return json.dumps(await function(**arguments), ensure_ascii=False, separators=(",", ":"))


async def _serve(folder: Path, functions: Functions, line: bytes) -> None:
    """Make the call that a line names, and hand its result or its error to the script."""
    pid, _, name = line.decode(errors="replace").partition(" ")
    try:
        status, text = 0, await _call(functions[name], name, (folder / f"{pid}.in").read_bytes())
    except Exception as error:
        status, text = 1, str(error)
    # The script may have killed the call.
    with suppress(OSError):
        (folder / f"{pid}.out").write_text(f"{text}\n", "utf-8", "replace")
        with os.fdopen(os.open(folder / f"{pid}.done", os.O_WRONLY | os.O_NONBLOCK), "w") as done:
            done.write(f"{status}\n")


async def run(script: str, functions: Functions) -> None:
    """Run a script in the workspace. Each function takes a JSON object, and prints one JSON value."""
    loop, tasks, unread = asyncio.get_running_loop(), set[asyncio.Task[None]](), bytearray()

    def take_calls() -> None:
        *lines, unread[:] = (unread + os.read(calls, 65536)).split(b"\n")
        tasks.update(loop.create_task(_serve(folder, functions, bytes(line))) for line in lines)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as path:
        (source := (folder := Path(path)) / "script.sh").write_text(script, "utf-8")
        os.mkfifo(folder / "calls")
        # Bash defines what it finds under such names, and so does each bash that the script starts.
        exported = {
            f"BASH_FUNC_{name}%%": _FUNCTION.format(folder=shlex.quote(path), name=name) for name in functions
        }
        process = subprocess.Popen(
            ["/bin/bash", source], stdin=subprocess.DEVNULL, cwd="/workspace", env=os.environ | exported
        )
        calls = os.open(folder / "calls", os.O_RDWR | os.O_NONBLOCK)
        try:
            loop.add_reader(calls, take_calls)
            await asyncio.to_thread(process.wait)
        finally:
            loop.remove_reader(calls)
            os.close(calls)
            for task in tasks:
                task.cancel()
            process.kill()
    if process.returncode:
        print(f"[Exit code {process.returncode}]", file=sys.stderr)
