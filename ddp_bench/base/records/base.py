"""What every record shares."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    # Building a validator takes milliseconds, and a tuning-cache hit needs few of them.
    model_config = ConfigDict(frozen=True, defer_build=True)
