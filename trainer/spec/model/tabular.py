"""`model=tabular`."""

from typing import Literal

from trainer.spec.model.base import BaseModelSpec


class TabularSpec(BaseModelSpec):
    """tabular"""

    type: Literal["tabular"] = "tabular"
