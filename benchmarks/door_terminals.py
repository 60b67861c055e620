"""A shell's answer through Jupyter's terminal socket, against the native one."""

import json
from contextlib import closing

from tests.support.server import TOKEN

# The echo of the command has no "=2".
COMMAND = "echo =$((1+1))\r"


def warm_terminals(ours, session_id, stack):
    """Ways to get "2" from a terminal, the native one first."""
    import websocket

    def way(path, request, text_of):
        name = ours.call("POST", f"/s/{session_id}/api/terminals", {})["name"]
        url = f"ws{ours.url.removeprefix('http')}{path}/{name}?token={TOKEN}"
        socket = stack.enter_context(closing(websocket.create_connection(url, timeout=60)))

        def ask():
            socket.send(json.dumps(request))
            seen = ""
            while "=2" not in seen or not seen.endswith("$ "):
                seen += text_of(json.loads(socket.recv()))
            return seen[seen.index("=2") + 1]

        return ask

    return {
        "Native API, a terminal": way(
            f"/v1/sessions/{session_id}/terminals",
            {"type": "input", "data": COMMAND},
            lambda message: message.get("data", ""),
        ),
        "Jupyter's terminal": way(
            f"/s/{session_id}/terminals/websocket",
            ["stdin", COMMAND],
            lambda message: message[1] if message[0] == "stdout" else "",
        ),
    }
