"""What the fork server does once, so that no launch of `train` has to."""

import gc
from importlib import import_module

from pydantic import BaseModel

_MODULES = (
    "torch._dynamo",
    "tests.launcher",
    "trainer.builder.sharded_assembly",
    "trainer.modes.eval",
    "trainer.modes.fit",
    "trainer.modes.predict",
)


def _build_validators(model):
    if model.__module__.startswith("trainer."):
        model.model_rebuild(raise_errors=False)
    for subclass in model.__subclasses__():
        _build_validators(subclass)


for name in _MODULES:
    import_module(name)
_build_validators(BaseModel)
gc.freeze()
