"""What the fork server does once, so that no launch of `train` has to."""

import contextlib
import gc
import os
import pkgutil
from importlib import import_module

from pydantic import BaseModel

import trainer
from tests.huge_pages import move_to_huge_pages
from trainer.schema.shape import all_keys

_ALWAYS = (
    "pyarrow.pandas_compat",  # Arrow imports pandas for its first array, if that is installed
    "pandas",
    "torch._dynamo",
    "tests.launcher",
    "trainer.builder.sharded_assembly",
    "trainer.cli.main",
    "trainer.config.defaults_list",
    "trainer.data.readers.table",
    "trainer.modes.eval",
    "trainer.modes.fit",
    "trainer.modes.predict",
    "trainer.report.run",
)
_FOR_MANY_TESTS = (
    "peft",
    "torch._inductor.compile_fx",
    "transformers.models.auto.tokenization_auto",
    *(
        f"transformers.models.{name}.modeling_{name}"
        for name in ("bert", "gpt2", "llama", "t5", "bart")
    ),
)
# Tests make their libraries fail, or configure them by variables that are read on import.
_NEVER = ("trainer.__main__", "trainer.callbacks.", "trainer.checkpoint.mirror.", "trainer.export.")


def _modules():
    """The seconds that the rest take pay off only in a whole suite, which xdist runs."""
    yield from _ALWAYS
    if "PYTEST_XDIST_WORKER" in os.environ:
        yield from _FOR_MANY_TESTS
        own = (module.name for module in pkgutil.walk_packages(trainer.__path__, "trainer."))
        yield from (name for name in own if not name.startswith(_NEVER))


def _build_validators(model):
    if model.__module__.startswith("trainer."):
        model.model_rebuild(raise_errors=False)
    for subclass in model.__subclasses__():
        _build_validators(subclass)


gc.disable()
for name in _modules():
    with contextlib.suppress(ImportError):  # an extra that is not installed
        import_module(name)
_build_validators(BaseModel)
list(all_keys())  # each key's shape is worked out once
gc.freeze()
gc.enable()
move_to_huge_pages()
