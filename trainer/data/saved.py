"""What every part of the saved preprocessing is made of."""

from pydantic import BaseModel, ConfigDict


class Saved(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
