"""The base class of the documents that the core stores."""

from pydantic import BaseModel, ConfigDict


class Stored(BaseModel):
    """A model that is read and written under its fields' aliases, which are their names on disk."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
