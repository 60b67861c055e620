"""The configuration of an Inspect task's sandbox. It can be imported without Inspect."""

from pydantic import BaseModel, ConfigDict

from interpreter.models import LimitsRequest


class InspectConfig(BaseModel):
    """The options of an Inspect sample's session, as in `POST /v1/sessions`.

    A plain string in its place is an image's name, or the path of a Compose file.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")
    image: str | None = None
    snapshot_id: str | None = None
    limits: LimitsRequest = LimitsRequest()
    env: dict[str, str] = {}
    ephemeral: bool = False
    egress: bool = True
    root: bool = False
    user: str | None = None
    """With `root`, the account for all that names no other. The default is root."""
    cwd: str | None = None
    """The sample's working folder. The default is the image's, or else the workspace."""

    def __hash__(self) -> int:
        return hash(self.model_dump_json())
