"""What the fork server does once, so that no launch of `train` has to."""

import gc

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401
from pydantic import BaseModel


def _build_validators(model):
    if model.__module__.startswith("trainer."):
        model.model_rebuild(raise_errors=False)
    for subclass in model.__subclasses__():
        _build_validators(subclass)


_build_validators(BaseModel)
gc.freeze()
