"""What the registry holds of a project's images, and of their imports. Each id is `PROJECT_ID/NAME`."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from interpreter import models

IMAGE_KIND, IMPORT_KIND = "project_image", "image_import"


def qualified(project_id: str, name: str) -> str:
    return f"{project_id}/{name}"


class _Named(BaseModel):
    """The fields that both documents have."""

    format: Literal[1] = 1
    project_id: str
    name: str
    source: str | None

    @property
    def id(self) -> str:
        return qualified(self.project_id, self.name)


class StoredImage(_Named):
    """A project's name for an image, with all that the API shows of it, as a node may lack its files."""

    digest: str
    source_digest: str | None
    source_id: str
    chosen_python: str | None
    layers: list[str]
    """The digests of the layers that the project has shown in full, and so need not send again."""
    size_bytes: int
    languages: list[str]
    workdir: str | None
    python_problem: str | None
    created_at: datetime


class StoredImport(_Named):
    """An import that is running, or one that failed with no client waiting to hear why."""

    node_id: str
    is_polled: bool
    error: models.ErrorDetail | None = None
    updated_at: datetime
