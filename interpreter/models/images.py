"""The native API's requests and results for images."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, SecretStr

from interpreter.models.base import NO_NUL, OPEN_ENUM, Request, Result, SandboxPath
from interpreter.models.server import ErrorDetail

IMAGE_NAME = r"[a-z0-9][a-z0-9._-]{0,62}"
ImageState = Literal["ready", "importing", "failed"]
ImportStep = Literal["waiting", "resolving", "downloading", "receiving", "unpacking", "preparing", "sharing"]


class RegistryCredentials(Request):
    """A login for a registry. It is used for one pull, and is not stored."""

    username: Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^:]+$"), NO_NUL]
    password: Annotated[SecretStr, Field(min_length=1, max_length=16384)]
    """A password or an access token."""


class PullRequest(Request):
    """A request to pull an image from a registry."""

    name: Annotated[str, Field(pattern=f"^{IMAGE_NAME}$")]
    """The name that sessions will ask for. An image of the project's that has it is replaced."""
    source: Annotated[str, Field(min_length=1, max_length=512)]
    """A reference with a tag or a digest, such as `registry.example.com/team/task:1.2`."""
    credentials: RegistryCredentials | None = None
    python: SandboxPath | None = None
    """The path of the image's Python. By default it is looked for."""
    wait: bool = True
    """With false, the answer is a 202 at once. Get the image until its state is not `importing`."""


class ImportProgress(Result):
    """How far a pull or an upload has come."""

    step: Annotated[ImportStep, OPEN_ENUM]
    done_bytes: int = 0
    """The bytes that this step has dealt with."""
    total_bytes: int | None = None
    """The bytes that this step has in all, if that is known."""


class Image(Result):
    """An image that sessions can run in, or one that is being imported."""

    name: str
    languages: list[str]
    is_default: bool
    state: Annotated[ImageState, OPEN_ENUM] = "ready"
    """That of the name's latest import. Until one succeeds, an earlier image keeps the name."""
    project_id: str | None = None
    """The project that it is private to. None for one of the server's, which all projects have."""
    digest: str | None = None
    """Cellblock's own id of the image. None if the name has no image yet."""
    size_bytes: int | None = None
    """Its unpacked size, as `total_image_mb` counts it."""
    source: str | None = None
    """The reference that it was pulled from. None for an archive or a recipe."""
    source_digest: str | None = None
    """The digest that the registry had for `source`. A pull by this digest gives the same image."""
    workdir: str | None = None
    """Where code starts, if not in the workspace."""
    python_problem: str | None = None
    """Why it has no Python kernel."""
    created_at: datetime | None = None
    progress: ImportProgress | None = None
    """Set while the state is `importing`."""
    error: ErrorDetail | None = None
    """Set if the state is `failed`."""
