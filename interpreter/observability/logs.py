"""The server's log: one JSON object a line, on stderr."""

import json
import logging
import re
from collections.abc import Iterable
from datetime import UTC, datetime

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "taskName"}
# Our own lines hold no credentials. This is for libraries', which may quote a request.
_CREDENTIAL = re.compile(
    r"(token=|ticket=|/t/|\b(?:bearer|authorization:? token) )[^\s&/'\"\\]+", re.IGNORECASE
)


class JsonFormatter(logging.Formatter):
    """A formatter that writes a record as one line of JSON, with credentials hidden."""

    def __init__(self, secrets: Iterable[str]) -> None:
        super().__init__()
        self._secrets = [json.dumps(secret)[1:-1] for secret in secrets]

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD_FIELDS},
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        line = json.dumps(entry, default=str)
        for secret in self._secrets:
            line = line.replace(secret, "[hidden]")
        return _CREDENTIAL.sub(r"\1[hidden]", line)


def configure(level: str, secrets: Iterable[str]) -> None:
    """Send all logging to stderr as JSON, with `secrets` hidden. `level` is for Cellblock's own loggers."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(secrets))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("interpreter").setLevel(level.upper())
    # A log on a full disk must not add errors of its own.
    logging.raiseExceptions = False
