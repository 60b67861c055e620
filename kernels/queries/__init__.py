"""Questions about a sandbox's files and ports, each answered by a short-lived process of the user's.

They change nothing. A slow pattern or a malformed document thus costs only the session that has it.
"""


class Refusal(Exception):
    """A question that has no answer. `code` is the name of an errno, and the message says why."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
