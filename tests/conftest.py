"""The environment of every test, and of every process that a test starts."""

import gc
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tests.huge_pages import move_to_huge_pages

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
    environment.setenv("HF_HUB_OFFLINE", "1")
    # xdist's workers inherit it, so a graph compiles once. Set it yourself to keep it warm.
    if not os.environ.get("TRAIN_CACHE"):
        environment.setenv("TRAIN_CACHE", _folder(config, "train-cache-"))
    if config.getoption("numprocesses", None) and shutil.which("g++"):
        programs = _folder(config, "train-compiler-")
        Path(programs, "g++").symlink_to(Path(__file__).with_name("precompiled.sh"))
        environment.setenv("PATH", programs, prepend=os.pathsep)


def _folder(config, prefix):
    folder = tempfile.mkdtemp(prefix=prefix)
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    return folder


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that live for good, so the collector need not visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        gc.set_threshold(20_000)  # tracing a step, or importing late, makes as many again


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Start each test and its fixtures from the same random state. Only slow ones may download."""
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("slow"):
            _allow_downloads(patch)
        return (yield)


def _allow_downloads(patch):
    # In this order, as a first import reads the variable for the value that is restored.
    patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    patch.delenv("HF_HUB_OFFLINE", raising=False)


@pytest.fixture(scope="module", autouse=True)
def same_process_for_each_file():
    """Undo what commands in this process leave, as xdist deals files out in no fixed order."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # the other cores run other files
    with mock.patch.dict(os.environ), mock.patch.dict("trainer.schema.redaction._stand_ins"):
        yield


@pytest.fixture(scope="module", autouse=True)
def forget_users_code(tmp_path_factory):
    """Drop what a file's tests imported from their folders, as the next may use the same names."""
    yield
    folders = str(tmp_path_factory.getbasetemp())
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(folders)]
    for name, module in list(sys.modules.items()):
        # Not by `getattr`, as some modules import more when they are asked for an attribute.
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(folders):
            del sys.modules[name]


@pytest.fixture(scope="session", autouse=True)
def no_contention_watcher():
    """Keep the thread out of this process, where it would outlive its test and race with others.

    The processes that tests start still have theirs.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer.runtime.contention.watch", lambda: None)
        yield


@pytest.fixture
def real_models(monkeypatch):
    """Allow downloads again, which the tests of tiny models turn off for the rest of the tests."""
    _allow_downloads(monkeypatch)


@pytest.fixture(scope="module")
def cheap_forks():
    """For a file whose tests fork this process many times."""
    move_to_huge_pages()


@pytest.fixture
def no_garbage_collection():
    """For a measure of time or memory, which what earlier tests left must not enter."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def ratings(tmp_path_factory):
    """The path of a table with two columns of ids."""
    from tests.ratings import write_ratings

    return write_ratings(tmp_path_factory.mktemp("ratings") / "ratings.csv")
