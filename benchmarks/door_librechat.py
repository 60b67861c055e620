"""LibreChat's door against the native API, for a cell and for a command, on one session."""

import json

from tests.support.librechat import jwt
from tests.support.server import TOKEN


def warm_ways(ours):
    """Return two sets of ways to get "2". The first of each is the native API's."""
    headers = {"Authorization": f"Bearer {jwt(sub='user')}"}

    def as_librechat(lang, code):
        body = {"lang": lang, "code": code, "runtime_session_hint": "conversation"}
        return json.loads(ours.send("POST", f"/t/{TOKEN}/librechat/exec", body, headers))

    path = f"/v1/sessions/{as_librechat('py', '')['runtime_session_id']}"
    cells = {
        "Native API, in LibreChat's session": lambda: ours.call(
            "POST", f"{path}/executions", {"code": "1+1"}
        )["text"],
        "LibreChat, Python": lambda: as_librechat("py", "1+1")["stdout"],
    }
    command = {"argv": ["bash", "-c", "printf 2"]}
    commands = {
        "Native API, bash": lambda: ours.call("POST", f"{path}/commands", command)["stdout"],
        "LibreChat, bash": lambda: as_librechat("bash", "printf 2")["stdout"],
    }
    return cells, commands
