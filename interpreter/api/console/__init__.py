"""The console and the embeddable transcript. The pages in `static` are clients of the native API."""

from interpreter.api.console.files import FILES, ConsoleFile
from interpreter.api.console.markdown import routes

__all__ = ["FILES", "ConsoleFile", "routes"]
