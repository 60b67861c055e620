"""A command through the Open Terminal API, against the same command through the native API."""

import json

from tests.support.server import TOKEN

COMMAND = "printf 2"


def warm_commands(ours):
    """Ways to get "2", on one session. The first is the native API's."""
    headers = {"Authorization": f"Bearer {TOKEN}", "X-User-Id": "bench", "X-Session-Id": "chat"}
    session = ours.call("POST", "/v1/sessions", {"name": "open-webui:bench"})

    def natively():
        request = {"argv": ["/bin/bash", "-c", f"exec 2>&1; {COMMAND}"]}
        return ours.call("POST", f"/v1/sessions/{session['id']}/commands", request)["stdout"]

    def as_open_webui():
        reply = ours.send("POST", "/open-terminal/user/execute", {"command": COMMAND}, headers)
        return json.loads(reply)["output"][0]["data"]

    return {"Native API, a Bash command": natively, "Open Terminal's `/execute`": as_open_webui}
