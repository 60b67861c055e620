"""The base class of the documents that the core stores."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict

DocumentFormat = Annotated[Literal[1, 2], AfterValidator(lambda _: 2)]
"""The version of a session's or a snapshot's document. Either is read, and 2 is written: it seals `env`."""


class Stored(BaseModel):
    """A model that is read and written under its fields' aliases, which are their names on disk."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
