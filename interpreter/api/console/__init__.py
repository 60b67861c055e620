"""The console and the embeddable transcript. The pages in `static` are clients of the native API."""

from interpreter.api.console.markdown import routes
from interpreter.api.console.static_files import STATIC_PATH_REGEX, ConsoleFileHandler

__all__ = ["STATIC_PATH_REGEX", "ConsoleFileHandler", "routes"]
