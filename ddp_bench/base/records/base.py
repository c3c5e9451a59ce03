"""The base class of the records that are stored or validated."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """An immutable pydantic model."""

    # Building a validator takes milliseconds, so each is built only when it is first used.
    model_config = ConfigDict(frozen=True, defer_build=True)
