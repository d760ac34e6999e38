"""What every model has."""

from typing import TYPE_CHECKING, Any

from pydantic import Field

from trainer.schema.base import Spec, Text
from trainer.schema.model.init_from import InitFromSpec


class BaseModelSpec(Spec):
    if TYPE_CHECKING:
        type: Any = None  # Each subclass declares its own.

    freeze: list[Text] = Field(default_factory=list)
    """Patterns (`fc1.*`) of parameters that training leaves as they are."""

    init_from: InitFromSpec | None = None
