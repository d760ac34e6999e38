"""`model`: the network.

Each subclass of `BaseModelSpec` in this package is a type, which the module of its name in
`trainer.models` builds.
"""

from typing import TYPE_CHECKING

from trainer.schema.base import union_of
from trainer.schema.model.base import BaseModelSpec
from trainer.schema.model.huggingface import HuggingFaceSpec
from trainer.schema.model.init_from import InitFromSpec
from trainer.schema.model.mlp import MlpSpec

__all__ = ["HuggingFaceSpec", "InitFromSpec", "MlpSpec", "ModelSpec"]

if TYPE_CHECKING:
    ModelSpec = BaseModelSpec
else:
    ModelSpec = union_of(BaseModelSpec, __name__, default=MlpSpec)
