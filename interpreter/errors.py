"""Errors that reach a person or a client. Each message names the cause and says what to do next."""


class SetupError(Exception):
    """A problem with the host or the configuration that stops the server or a command."""


class RequestError(Exception):
    """A refused request. `code` is stable, and the API sends it with the HTTP `status`."""

    status = 400

    def __init__(self, code: str, message: str, *, retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s

    def __reduce__(self) -> tuple[object, ...]:
        """Support pickling, so that the error can come back from a worker process."""
        return type(self), (self.code, self.message), vars(self)


class Invalid(RequestError):
    """A request that is malformed, or has a bad value."""

    status = 400


class Unauthorized(RequestError):
    """A token that is missing, wrong, expired or revoked."""

    status = 401


class Forbidden(RequestError):
    """A request that the caller is not allowed to make."""

    status = 403


class NotFound(RequestError):
    """A resource that does not exist, or that the caller cannot see."""

    status = 404


class Conflict(RequestError):
    """A request that does not fit the resource's present state."""

    status = 409


class Gone(RequestError):
    """A resource that has ended, such as a closed session or an expired link."""

    status = 410


class TooLarge(RequestError):
    """A request or a file that is over a size limit."""

    status = 413


class TooMany(RequestError):
    """A rate limit, quota or capacity that has been reached."""

    status = 429


class Unsupported(RequestError):
    """A feature that this server or its backend does not have."""

    status = 501


class BadGateway(RequestError):
    """A service in a sandbox that could not be reached, or did not answer properly."""

    status = 502


class Unavailable(RequestError):
    """A server or a sandbox that cannot serve the request at present."""

    status = 503


class NoConnection(Unavailable):
    """A server that could not be reached, or did not come back. Only the SDK raises it."""


class ClusterUnavailable(Unavailable):
    """A request that needs PostgreSQL, the object store or another node, which cannot be reached now."""


class StorageFull(RequestError):
    """A disk or a storage allowance that has no room left."""

    status = 507
