"""Errors that reach a person or a client. Each message names the cause and says what to do next."""


class SetupError(Exception):
    """The server or a command cannot go on with this host or configuration."""


class RequestError(Exception):
    """A request was refused. `code` is stable; front doors send it with `status`."""

    status = 400

    def __init__(self, code: str, message: str, *, retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s

    def __reduce__(self) -> tuple[object, ...]:
        """So that it can come back from a harness's worker process."""
        return type(self), (self.code, self.message), vars(self)


class Invalid(RequestError):
    status = 400


class Unauthorized(RequestError):
    status = 401


class Forbidden(RequestError):
    status = 403


class NotFound(RequestError):
    status = 404


class Conflict(RequestError):
    status = 409


class Gone(RequestError):
    status = 410


class TooLarge(RequestError):
    status = 413


class TooMany(RequestError):
    status = 429


class Unsupported(RequestError):
    status = 501


class BadGateway(RequestError):
    status = 502


class Unavailable(RequestError):
    status = 503


class NoConnection(Unavailable):
    """A client's own: the server could not be reached, or did not come back."""


class StorageFull(RequestError):
    status = 507
