"""What every node of the schema is made of."""

from enum import Enum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Spec(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )


class Role(Enum):
    """What a key means to a saved run. A key without one has its parent's; the root's is SHAPING.

    The first three are the result keys: saved with the run and compared on resume.
    """

    FIXED = "fixed"
    """A change would falsify the saved state, so it is refused."""
    SHAPING = "shaping"
    """A change takes effect and changes bits: the run is no longer `exact`."""
    NEUTRAL = "neutral"
    """A change takes effect and changes no bit."""
    PLACEMENT = "placement"
    """Settled again at each launch."""
    INVOCATION = "invocation"
    """Belongs to one command, and is never read from a run."""


class Mark(Enum):
    """How the launcher treats a key's value."""

    PATH = "path"
    """`~` is expanded, and a relative path is anchored where the command is typed."""


def _whole(value: Any) -> Any:
    # `steps=1e5` is a float to YAML and to Hydra.
    return int(value) if isinstance(value, float) and value.is_integer() else value


Auto = Literal["auto"]
Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_whole)]
Natural = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(_whole)]
Seed = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Text = Annotated[str, Field(min_length=1)]
PathText = Annotated[str, Field(min_length=1), Mark.PATH]
