"""`model`: the network. Each type is built by the module of its name in `trainer.models`."""

from typing import Annotated

from pydantic import Field

from trainer.schema.model.cnn import CnnSpec
from trainer.schema.model.custom import CustomModelSpec
from trainer.schema.model.gpt import GptSpec
from trainer.schema.model.huggingface import HuggingFaceSpec
from trainer.schema.model.init_from import InitFromSpec
from trainer.schema.model.mlp import MlpSpec
from trainer.schema.model.resnet import ResnetSpec
from trainer.schema.model.sequential import SequentialSpec
from trainer.schema.model.tabular import TabularSpec
from trainer.schema.model.text_classifier import TextClassifierSpec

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
