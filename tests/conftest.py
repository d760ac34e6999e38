"""The environment of every test, and of every process that a test starts."""

import gc
import os
import shutil
import tempfile

import pytest

pytest_plugins = ["tests.tiers", "tests.stable_ids"]

# Inside a job, `train` would take the job's shape for its own.
_JOB_PREFIXES = ("SLURM_", "TORCHELASTIC_")
_JOB_VARIABLES = {
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK", "LOCAL_RANK", "GROUP_RANK"),
    *("MASTER_ADDR", "MASTER_PORT", "TRAIN_TOKEN"),
}


def pytest_configure(config):
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    for name in list(os.environ):
        if name in _JOB_VARIABLES or name.startswith(_JOB_PREFIXES):
            environment.delenv(name)
    environment.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    # xdist's workers inherit it, so a graph compiles once. Set it yourself to keep it warm.
    if not os.environ.get("TRAIN_CACHE"):
        cache = tempfile.mkdtemp(prefix="train-cache-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
        environment.setenv("TRAIN_CACHE", cache)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that live for good, so the collector need not visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def no_garbage_collection():
    """For a measure of time or memory, which what earlier tests left must not enter."""
    gc.disable()
    yield
    gc.enable()
