"""What makes two steps one entry of the cache, and how entries are shared and mended."""

import errno
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional

from tests.engine.precision.running import MLP, Run
from trainer.engine import compile as compiling
from trainer.engine.kernels import cache
from trainer.engine.kernels.operator_log import record_operators


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAIN_CACHE", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "compiled"


@pytest.fixture
def operator_log_of(monkeypatch):
    def operator_log_of(*words):
        found, run = [], Run(*MLP, *words)
        monkeypatch.setattr(compiling, "compile_for_cpu", lambda *all: found.append(all[-1]))
        before = run.bits()
        run.sink.compile()
        assert run.bits() == before
        assert all(found)
        return tuple(found)

    return operator_log_of


def test_runs_that_differ_in_numbers_alone_are_one_entry(operator_log_of):
    numbers = "optimizer.lr=0.3 optimizer.weight_decay=0.5 optimizer.betas=[0.5,0.6] seed=7"
    assert operator_log_of(*numbers.split(), "schedule=cosine", "sink.size=3") == operator_log_of()


def test_whatever_shapes_the_graph_makes_another_entry(operator_log_of):
    changes = [
        "seed=0",
        "model.dropout=0.3",
        "model.activation=tanh",
        "model.hidden=[16,17]",
        "batch_size=17",
        "optimizer=adam",
        "optimizer.clip_norm=2",
        "optimizer.clip_norm=3",
        "task.class_weights=balanced",
        "precision=bf16",
        "ema.decay=0.9",
    ]
    assert len({operator_log_of(change) for change in changes}) == len(changes)


def test_the_operator_log_tells_apart_operands_constants_and_places():
    constants = torch.ones(2), torch.tensor([1.0, 2.0])
    functions = [
        lambda a, b: a - b,
        lambda a, b: b - a,
        lambda a, b: a - a,
        lambda a, b: a * 2,
        lambda a, b: a * 2.000001,
        lambda a, b: a * constants[0],
        lambda a, b: a * constants[1],
        lambda a, b: a * torch.tensor([1.0, 3.0]),
        lambda a, b: a * torch.tensor([1.0, 4.0]),
        lambda a, b: a[:1] * 2,
        lambda a, b: a[1:] * 2,
        lambda a, b: a[b.long() * 0],
        lambda a, b: functional.gelu(a),
        lambda a, b: functional.gelu(a, approximate="tanh"),
    ]
    ones, others = (
        [
            record_operators(function, [torch.full([2], value) for _ in "ab"])
            for function in functions
        ]
        for value in (1.0, 5.0)
    )
    assert all(ones) and len(set(ones)) == len(functions)
    assert ones == others


@pytest.mark.parametrize(
    "function",
    [lambda a: a if a.sum() > 0 else -a, lambda a: a[a > 0], torch.nonzero, lambda a: a[7]],
)
def test_a_step_that_reads_values_or_fails_is_left_to_the_trace(function):
    assert record_operators(function, [torch.ones(2)]) is None


def entry(folder, facts):
    before = set(folder.glob("*.so"))
    cache.cached_library("step", facts, lambda _: b"code")
    (path,) = set(folder.glob("*.so")) - before
    return path


def test_those_who_ask_at_once_share_one_build(folder):
    builds = []

    def build(scratch):
        builds.append(time.sleep(0.1))
        return b"code"

    with ThreadPoolExecutor(12) as pool:
        found = set(pool.map(lambda _: cache.cached_library("step", 1, build), range(12)))
    assert (len(builds), found) == (1, {b"code"})


@pytest.mark.parametrize("damage", [b"", b"co", b"c0de"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    entry(folder, 1).write_bytes(damage)
    assert cache.cached_library("step", 1, lambda _: b"anew") == b"anew"
    assert len(list(folder.glob("*.so"))) == 1


def test_a_failed_build_leaves_no_entry(folder):
    with pytest.raises(ZeroDivisionError):
        cache.cached_library("step", 1, lambda _: 1 / 0)
    assert cache.cached_library("step", 1, lambda _: b"code") == b"code"


def refusing(number, function, folder):
    """`function`, which fails for a path in `folder`. File modes would not stop root."""

    def refuse(path, *arguments, **options):
        if str(path).startswith(str(folder)):
            raise OSError(number, os.strerror(number))
        return function(path, *arguments, **options)

    return refuse


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES, errno.ENOSPC, errno.EDQUOT])
def test_a_cache_that_takes_nothing_gives_what_it_has_and_the_rest_is_built_once(
    folder, monkeypatch, number
):
    entry(folder, 1)
    for module, name in ((cache, "replacing"), (cache, "FileLock"), (os, "utime")):
        monkeypatch.setattr(module, name, refusing(number, getattr(module, name), folder))
    assert cache.cached_library("step", 1, lambda _: b"anew") == b"code"
    assert cache.cached_library("step", 2, lambda _: b"other") == b"other"
    assert cache.cached_library("step", 2, lambda _: b"anew") == b"other"


def test_with_no_folder_at_all_a_library_is_still_built(folder):
    for path in (folder, folder.with_name(f"train-compiled-{os.getuid()}")):
        path.touch()
    assert cache.cached_library("step", 1, lambda _: b"code") == b"code"


def test_a_spare_folder_that_others_can_write_to_is_not_read(folder):
    entry(folder, 1)
    folder.rename(folder.with_name(f"train-compiled-{os.getuid()}")).chmod(0o777)
    assert cache.cached_library("step", 1, lambda _: b"anew") == b"anew"


def test_a_failed_build_is_tried_again_elsewhere_unless_the_model_is_the_cause(folder):
    places = []

    def build(scratch, error):
        places.append(scratch)
        if len(places) < 3:
            raise error
        return b"code"

    with pytest.raises(NotImplementedError):
        cache.cached_library("step", 1, lambda scratch: build(scratch, NotImplementedError))
    assert cache.cached_library("step", 1, lambda scratch: build(scratch, OSError)) == b"code"
    assert [place.parent for place in places] == [folder.parent, folder.parent, folder]


def test_the_least_recently_used_entry_goes(folder, monkeypatch):
    monkeypatch.setattr(cache, "_CACHED_LIBRARIES", 2)
    first, second = entry(folder, 1), entry(folder, 2)
    os.utime(first, (1, 1))
    os.utime(second, (2, 2))
    cache.cached_library("step", 1, lambda _: b"")
    third = entry(folder, 3)
    assert set(folder.glob("*.so")) == {first, third}
