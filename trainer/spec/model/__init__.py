"""`model`: the network. Each type is built by the module of its name in `trainer.models`."""

from typing import Annotated

from pydantic import Field

from trainer.spec.model.cnn import CnnSpec
from trainer.spec.model.custom import CustomModelSpec
from trainer.spec.model.gpt import GptSpec
from trainer.spec.model.huggingface import HuggingFaceSpec
from trainer.spec.model.init_from import InitFromSpec
from trainer.spec.model.mlp import MlpSpec
from trainer.spec.model.resnet import ResnetSpec
from trainer.spec.model.sequential import SequentialSpec
from trainer.spec.model.tabular import TabularSpec
from trainer.spec.model.text_classifier import TextClassifierSpec

__all__ = ["HuggingFaceSpec", "InitFromSpec", "MlpSpec", "ModelSpec"]

ModelSpec = Annotated[
    MlpSpec
    | TabularSpec
    | CnnSpec
    | ResnetSpec
    | GptSpec
    | TextClassifierSpec
    | SequentialSpec
    | HuggingFaceSpec
    | CustomModelSpec,
    Field(discriminator="type"),
]
