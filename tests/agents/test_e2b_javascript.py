"""With E2B's JavaScript SDK. The script beside its packages does the work, and reports what it saw."""

import re
from pathlib import Path

import pytest

from tests.agents.test_e2b import variables
from tests.support import node


class Matching:
    """Equals any text in which a pattern is found."""

    def __init__(self, pattern):
        self.pattern = pattern

    def __eq__(self, text):
        return isinstance(text, str) and bool(re.search(self.pattern, text))

    def __repr__(self):
        return f"Matching({self.pattern!r})"


def run(api, *parts):
    folder = node.install(Path(__file__).with_name("e2b_js"))
    return node.run(folder / "main.mjs", *parts, **variables(api.server))


def test_the_javascript_sdk(api):
    seen = run(api, "code", "files", "commands", "watching", "pty", "life")
    assert seen["code"] == {
        "text": "42",
        "lines": ["Oslo\n"],
        "data": {"a": [3]},
        "chart": ["bar", [{"label": "0", "group": "a", "value": 3}]],
        "error": "ZeroDivisionError",
        "bash": ["/tmp\n"],
        "silent": Matching("^TimeoutError: Execution timed out"),
        "afterwards": "6",
        "refused": Matching("no language 'r'"),
    }
    assert seen["files"] == {
        "read": ["text", [0, 255]],
        "listed": ["dir /home/user/a/b", "file /home/user/a/b/bytes", "file /home/user/a/moved"],
        "made": [True, False],
        "missing": Matching("^FileNotFoundError: .*No such file"),
        "refused": Matching("Read-only|Permission denied"),
        "exists": [False, True],
    }
    assert seen["commands"] == {
        "stdout": "typed",
        "exit": [3, "no\n"],
        "killed": [True, False, False],
        "gone": Matching("^NotFoundError: .*No command or terminal with the pid"),
        "refused": Matching("does not support any user but 'user'"),
    }
    assert seen["watching"] == {
        "events": ["create deep/new", "write deep/new"],
        "missing": Matching("^FileNotFoundError: .*No such file"),
    }
    assert seen["pty"] == {
        "exitCode": 4,
        "screen": Matching("(?s)é Oslo 10 50.*20 90"),
        "killed": [True, False, False],
        "refused": Matching("^InvalidArgumentError: .*rows"),
    }
    assert seen["life"] == {
        "hasMemory": True,
        "listed": [True],
        "running": [True, True, False],
        "gone": [Matching("^SandboxNotRunningError: .*was not found")] * 2,
    }


@pytest.mark.thorough
def test_a_silent_cell_outlasts_the_request_timeout_and_its_keep_alives_are_no_output(api):
    assert run(api, "silence") == {"silence": ["1", 1]}
