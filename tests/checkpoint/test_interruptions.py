"""A save is failed, and killed, at each of its file-system operations in turn."""

import errno
import io
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.checkpoint.stores import Bench, same, state, write_key
from trainer.checkpoint import mirror
from trainer.checkpoint.mirror import operations
from trainer.checkpoint.reader import read_checkpoint
from trainer.checkpoint.result import read_weights, write_result
from trainer.errors import RunError
from trainer.state import Snapshot

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
    pytest.mark.usefixtures("cheap_forks"),
]

CALLS = ["open", "mkdir", "rename", "replace", "link", "unlink", "rmdir", "fsync"]


def intercept(patch, before):
    """Call `before(name, *arguments)` ahead of every operation that touches a file."""
    real_open = io.open

    def watched(name, function):
        def call(*arguments, **options):
            before(name, *arguments)
            return function(*arguments, **options)

        return call

    class Watched(io.FileIO):
        def write(self, data):
            before("write", self.name)
            # Short writes, so that files are also cut in the middle.
            return super().write(data[:700])

    def open_file(path, mode="r", *arguments, **options):
        if mode in ("xb", "wb"):
            before("create", path)
            return io.BufferedWriter(Watched(path, mode))
        return real_open(path, mode, *arguments, **options)

    for name in CALLS:
        patch.setattr(os, name, watched(name, getattr(os, name)))
    patch.setattr(io, "open", open_file)


def interrupted(work, index, how):
    """Do `work` with its operation number `index` going wrong. False if it has fewer."""
    counter, reached = itertools.count(), []

    def before(*_):
        if next(counter) == index:
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            reached.append(index)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if how == "fail":
        with pytest.MonkeyPatch.context() as patch:
            intercept(patch, before)
            work()
        return bool(reached)
    if (pid := os.fork()) == 0:
        status = 1
        try:
            intercept(pytest.MonkeyPatch(), before)
            work()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def with_frozen(snapshot):
    tensors = {**snapshot.tensors, "frozen/table": torch.ones(8)}
    return Snapshot(snapshot.step, tensors, snapshot.progress)


@pytest.mark.parametrize("how", ["fail", "kill"])
@pytest.mark.parametrize("case", ["first", "next", "same step", "shared and encrypted"])
def test_no_operation_of_a_save_can_lose_a_durable_step(tmp_path, how, case):
    settings = {"keep": 1}
    if case == "shared and encrypted":
        settings |= {"deduplicate": True, "key_file": write_key(tmp_path / "key")}
    old = None if case == "first" else with_frozen(state(1))
    new = with_frozen(state(1 if case == "same step" else 2, seed=7))
    outcomes = []
    for index in itertools.count():
        bench = Bench(tmp_path / str(index), **settings)
        if old:
            bench.save(old)
        if not interrupted(lambda bench=bench: bench.save(new), index, how):
            break
        restored = bench.restore()
        is_new = restored is not None and same(restored, new)
        assert is_new or (same(restored, old) if old else restored is None), index
        assert is_new or not bench.events("checkpoint_saved")[bool(old) :], index
        assert bench.events("checkpoint_damaged") == [], index
        outcomes.append(is_new)

        # Whoever takes over saves the same step, goes on, and leaves nothing of the accident.
        bench.save(new, 3)
        assert same(bench.restore(), state(3))
        assert bench.names() == ["step-3"], index
    assert len(outcomes) > 20
    assert set(outcomes) == {False, True}


def test_everything_is_synced_before_it_is_published_or_anything_is_pruned(tmp_path, monkeypatch):
    """A kill leaves the page cache; a power cut does not."""
    bench, trace = Bench(tmp_path, keep=1).save(1), []

    def note(name, target, *_):
        path = Path(f"/proc/self/fd/{target}").readlink() if name == "fsync" else Path(str(target))
        trace.append((name, path))

    intercept(monkeypatch, note)
    bench.save(2)
    monkeypatch.undo()
    publish, prune = [index for index, (name, _) in enumerate(trace) if name == "rename"]
    staged = trace[publish][1]
    files = [path for name, path in trace if name == "create"]
    assert files[-1].name == "manifest.json"
    for path in files:
        last_write = max(index for index, entry in enumerate(trace) if entry == ("write", path))
        assert ("fsync", path) in trace[last_write:publish]
    assert trace[publish - 1] == ("fsync", staged)
    assert ("fsync", bench.run.checkpoints) in trace[publish:prune]
    assert trace[prune][1] == bench.directory(1)


@pytest.mark.parametrize("how", ["fail", "kill"])
def test_the_result_is_whole_or_as_it_was(tmp_path, how):
    bench, steps = Bench(tmp_path), set()

    def write():
        try:
            write_result(bench.run, bench.spec, state(2).under("model/"), 2)
        except RunError as error:
            assert "could not be stored" in str(error)

    for index in itertools.count():
        write_result(bench.run, bench.spec, state(1).under("model/"), 1)
        assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
        if not interrupted(write, index, how):
            break
        weights, description = read_weights(bench.run, bench.spec, None)
        step = int(description.split()[-1])
        assert torch.equal(weights["embed"], state(step).tensors["model/embed"])
        steps.add(step)
    assert steps == {1, 2}


@pytest.mark.parametrize("step", [1, 2])
def test_no_operation_of_an_upload_can_lose_what_the_mirror_had(tmp_path, monkeypatch, step):
    monkeypatch.setattr(operations, "RETRY_SECONDS", ())
    live, start, outcomes = tmp_path / "live", tmp_path / "start", set()
    bench = Bench(live / "run", keep=1, mirror=str(live / "mirror"))
    bench.run.config.write_text("seed: 0\n")
    old, new = state(1), state(step, seed=7)
    bench.save(old)
    Bench(live / "run", keep=1).save(new)
    shutil.copytree(live, start)

    def upload():
        mirror.update(bench.run, bench.spec, bench.emit)

    for index in itertools.count():
        shutil.rmtree(live)
        shutil.copytree(start, live)
        if not interrupted(upload, index, "kill"):
            break
        manifests = sorted((live / "mirror").glob("checkpoints/*/manifest.json"))
        found = [read_checkpoint(path.parent)[0] for path in manifests]
        assert same(found[-1], old) or same(found[-1], new), index
        outcomes.add(same(found[-1], new))
        upload()
        assert same(read_checkpoint(live / f"mirror/checkpoints/step-{step}")[0], new)
    assert outcomes == {False, True}
    assert bench.events("mirror_failed") == []
