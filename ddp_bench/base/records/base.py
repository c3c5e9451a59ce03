"""The base class of the records that are stored or validated."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, PlainSerializer

from ddp_bench.base.records.secrets import masked_text


class Record(BaseModel):
    """An immutable pydantic model."""

    # Building a validator takes milliseconds, so each is built only when it is first used.
    model_config = ConfigDict(frozen=True, defer_build=True)


# Text that may quote an error of the user's code. Its secrets are masked when it is written out.
QuotedText = Annotated[str, PlainSerializer(masked_text)]
