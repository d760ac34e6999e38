"""What every model has."""

from pydantic import Field

from trainer.spec.base import Spec, Text
from trainer.spec.model.init_from import InitFromSpec


class BaseModelSpec(Spec):
    freeze: list[Text] = Field(default_factory=list)
    """Patterns (`fc1.*`) of parameters that training leaves as they are."""

    init_from: InitFromSpec | None = None
