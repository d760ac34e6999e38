"""What the fork server does once, so that no launch of `train` has to."""

import ctypes
import gc
import os
import pkgutil
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel

import trainer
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
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama")),
)
# Tests make their libraries fail, or configure them by variables that are read on import.
_NEVER = ("trainer.__main__", "trainer.callbacks.", "trainer.checkpoint.mirror.", "trainer.export.")

_MADV_COLLAPSE = 25
_HUGE_PAGE = 2**21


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


def _move_to_huge_pages():
    """Halve the kernel's time for a launch, most of which goes to copying and freeing page tables.

    Linux before 6.1 refuses, which changes nothing else.
    """
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, _, _, _, *name = line.split()
        if access == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            for page in range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                madvise(page, _HUGE_PAGE, _MADV_COLLAPSE)


gc.disable()
for name in _modules():
    import_module(name)
_build_validators(BaseModel)
list(all_keys())  # each key's shape is worked out once
gc.freeze()
gc.enable()
_move_to_huge_pages()
