"""LibreChat's Code API: code that runs in a session of a user's or a conversation's own, and its files.

Nothing is stored but sessions. Their names come from what LibreChat sends, so every node finds the same.
"""

from interpreter.api.librechat import execution, files, programmatic
from interpreter.api.librechat.handler import LibreChatHandler
from interpreter.api.routing import Routes

ROUTES = Routes([*execution.routes, *programmatic.routes, *files.routes])

__all__ = ["ROUTES", "LibreChatHandler"]
