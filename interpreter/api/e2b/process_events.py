"""The messages of a process's stream, which commands and terminals share."""

import base64
import signal

from interpreter.api.e2b import connect_framing


def encode_event(**fields: object) -> bytes:
    return connect_framing.encode_message({"event": fields})


KEEPALIVE = encode_event(keepalive={})


def encode_output(stream: str, data: bytes) -> bytes:
    """Encode a piece of `stdout`, `stderr` or `pty`."""
    return encode_event(data={stream: base64.b64encode(data).decode()})


def encode_exit(code: int | None, explanation: str) -> bytes:
    """Encode a stream's last messages. The exit code is negative for a signal, and None if it is unknown."""
    if code is not None and code >= 0:
        end = {"exitCode": code, "exited": True, "status": f"exit status {code}"}
    else:
        name = signal.strsignal(-code) if code and -code < signal.NSIG else "lost"
        end = {"exitCode": -1, "exited": False, "status": f"signal: {str(name).lower()}"}
    if end["exitCode"]:
        end["error"] = explanation or end["status"]
    return encode_event(end=end) + connect_framing.encode_end_of_stream()
