"""What is saved comes back, in every background mode."""

import contextlib
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.stores import MODES, Bench, same, same_tensors, state, tree, write_key
from tests.support import ROOT, wait_for
from trainer.checkpoint.format import packing
from trainer.checkpoint.format.tensors import DTYPES
from trainer.checkpoint.reader import read_checkpoint
from trainer.checkpoint.writer import Writer
from trainer.errors import RunError
from trainer.state import Snapshot


def writer_processes(pid="self"):
    children = " ".join(p.read_text() for p in Path(f"/proc/{pid}/task").glob("*/children"))
    return [
        int(child)
        for child in children.split()
        if b"writer_process" in Path(f"/proc/{child}/cmdline").read_bytes()
    ]


@contextlib.contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        for pid in [0, *writer_processes()]:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, before[1]))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("background", MODES)
def test_the_state_may_change_as_soon_as_save_returns(tmp_path, background):
    bench = Bench(tmp_path, background=background)
    with bench.saver() as saver:
        for step in (1, 2, 3):
            live = state(step)
            saver.save(live)
            for tensor in live.tensors.values():
                tensor.zero_()
            live.progress["step"] = -1
    for step in (1, 2, 3):
        assert same(read_checkpoint(bench.directory(step))[0], state(step))
    assert [row["step"] for row in bench.events("checkpoint_saved")] == [1, 2, 3]
    assert writer_processes() == []


@pytest.mark.parametrize("seed", range(12))
def test_any_tensors_come_back_bit_for_bit(tmp_path, monkeypatch, seed):
    for limit, size in {"FILE_BYTES": 200, "ALONE_BYTES": 64, "BLOCK_BYTES": 48}.items():
        monkeypatch.setattr(packing, limit, size)
    chance, bits = random.Random(seed), torch.Generator().manual_seed(seed)
    tensors = {}
    for index, dtype in enumerate(DTYPES.values()):
        shape = [chance.choice([0, 1, 2, 5, 7, 9]) for _ in range(chance.randrange(4))]
        size = torch.Size(shape).numel() * dtype.itemsize
        top = 2 if dtype is torch.bool else 256
        noise = torch.randint(top, (size + 16,), dtype=torch.uint8, generator=bits)
        tensor = noise[:size].view(dtype).view(shape)
        group = chance.choice(["model/", "best/", "state/", "", "Odd Group/", "../"])
        tensors[f"{group}é {index}"] = tensor.mT if tensor.ndim > 1 and index % 2 else tensor
    tensors["strided"] = torch.arange(20.0)[::3]
    tensors["state/strided"] = torch.nn.Parameter(torch.ones(2))
    bench = Bench(
        tmp_path / "run",
        background=MODES[seed % 2],
        deduplicate=seed % 4 > 1,
        key_file=write_key(tmp_path / "key") if seed % 3 == 0 else None,
    )
    restored = bench.save(Snapshot(0, tensors, {})).restore()
    assert same_tensors(restored.tensors, {n: t.detach().contiguous() for n, t in tensors.items()})


def test_files_are_plain_safetensors_and_tied_weights_are_stored_once(tmp_path):
    bench = Bench(tmp_path, metadata={"team": "vision", "trial": 3}).save(1)
    expected = state(1).under("model/")
    del expected["head"]
    assert same_tensors(load_file(bench.file(1)), expected)
    restored = bench.restore().tensors
    assert restored["model/head"] is restored["model/embed"]
    assert bench.manifest(1)["metadata"] == {"team": "vision", "trial": 3}


def test_a_run_that_never_saved_restores_nothing_and_writes_nothing(tmp_path):
    store = Bench(tmp_path).store()
    assert (store.restore(), store.steps(), store.newest_progress()) == (None, [], None)
    assert list(tmp_path.iterdir()) == []


def test_saving_a_step_again_replaces_it_and_keeps_its_claims(tmp_path):
    bench = Bench(tmp_path).save(5, score=0.5, pinned=True).save(state(5, seed=99))
    assert same(bench.restore(), state(5, seed=99))
    assert bench.store().newest_progress()["seed"] == 99
    manifest = bench.manifest(5)
    assert (manifest["score"], manifest["pinned"]) == (0.5, True)
    assert tree(bench.directory(5)).keys() == {"manifest.json", *manifest["files"]}


def test_weights_only_saves_leave_the_last_whole_state_in_place(tmp_path):
    bench = Bench(tmp_path, weights_only=True, keep=1).save(1)
    assert {name.split("/")[0] for name in bench.manifest(1)["tensors"]} == {"model", "best"}
    assert bench.restore() is None
    assert "weights only" in bench.events("restarted")[0]["message"]
    bench.save(2, required=True).save(2, 3, 4)
    assert bench.steps() == [2, 4]
    assert same(bench.restore(), state(2))
    assert bench.store().newest_progress()["step"] == 2


@pytest.mark.parametrize("background", MODES)
def test_a_full_disk_is_a_warning_unless_the_save_is_required(tmp_path, background):
    bench = Bench(tmp_path, background=background, keep=1)
    with bench.saver() as saver:
        saver.save(state(1))
        saver.wait()
        before = tree(tmp_path)
        with file_size_limit(100):
            saver.save(state(2))
            saver.save(state(3))
            with pytest.raises(RunError, match=r"Step 4 could not be saved.*File too large"):
                saver.save(state(4), required=True)
        assert tree(tmp_path) == before
        saver.save(state(5))
    assert same(bench.restore(), state(5))
    failures = bench.events("checkpoint_failed")
    assert [(row["step"], "message" in row) for row in failures] == [
        (2, True),
        (3, False),
        (4, False),
    ]
    assert [row["step"] for row in bench.events("checkpoint_saved")] == [1, 5]


def test_shared_memory_that_cannot_be_had_fails_only_that_save(tmp_path):
    bench = Bench(tmp_path, background="process")
    with bench.saver() as saver:
        with file_size_limit(100):
            saver.save(state(1))
        saver.save(state(2))
    assert [row["step"] for row in bench.events("checkpoint_failed")] == [1]
    assert bench.steps() == [2]


@pytest.mark.parametrize("background", ["thread", "process"])
@pytest.mark.usefixtures("no_garbage_collection")
def test_saves_reuse_the_reserved_buffer_and_so_take_no_new_memory(tmp_path, background):
    def resident():
        return psutil.Process().memory_info().rss

    size = 32 * 2**20
    tensors = {"model/w": torch.ones(size // 4)}
    bench = Bench(tmp_path, background=background, keep=1).save(0)
    with bench.saver() as saver:
        before = resident()
        saver.reserve(Snapshot(0, tensors, {}))
        saver.wait()
        assert 0.9 * size < resident() - before < 1.2 * size
        for step in (1, 2, 3):
            saver.save(Snapshot(step, tensors, {}))
            assert resident() - before < 1.2 * size
    assert resident() - before < 0.2 * size
    assert same_tensors(bench.restore().tensors, tensors)


def test_a_background_save_does_not_hold_up_the_caller(tmp_path, monkeypatch):
    gate, write = threading.Event(), Writer.write
    monkeypatch.setattr(Writer, "write", lambda *args: gate.wait(30) and write(*args))
    bench = Bench(tmp_path, background="thread", best=1)
    with bench.saver() as saver:
        saver.save(state(1), score=0.5)
        assert (saver.would_be_best(0.4), saver.would_be_best(0.6)) == (False, True)
        assert (bench.steps(), bench.log) == ([], [])
        gate.set()
    assert bench.steps() == [1]


def test_the_writer_process_is_isolated_and_replaced_if_it_dies(tmp_path):
    bench = Bench(tmp_path, background="process")
    with socket.socket() as inheritable, bench.saver() as saver:
        inheritable.set_inheritable(True)
        saver.save(state(1))
        (child,) = wait_for(writer_processes)
        os.kill(child, signal.SIGTERM)
        os.kill(child, signal.SIGINT)
        saver.save(state(2))
        saver.wait()
        assert writer_processes() == [child]
        held = {str(path.readlink()) for path in Path(f"/proc/{child}/fd").iterdir()}
        assert str(Path(f"/proc/self/fd/{inheritable.fileno()}").readlink()) not in held
        assert "libtorch" not in Path(f"/proc/{child}/maps").read_text()

        os.kill(child, signal.SIGSTOP)
        saver.save(state(3))
        wait_for(a_thread_awaits_the_child)
        os.kill(child, signal.SIGKILL)
        saver.save(state(4))
    assert [row["step"] for row in bench.events("checkpoint_failed")] == [3]
    assert bench.steps() == [1, 2, 4]


def a_thread_awaits_the_child():
    return any(frame.f_code.co_name == "ask" for frame in sys._current_frames().values())


WORKER = """
import sys, threading
from tests.checkpoint.stores import Bench, state
with Bench(sys.argv[1], background="process").saver() as saver:
    caller = threading.Thread(target=lambda: (saver.save(state(1)), saver.wait()))
    caller.start()
    caller.join()
    print("saved", flush=True)
    sys.stdin.read()
"""


def test_the_writer_process_outlives_the_calling_thread_but_not_the_worker(tmp_path):
    command = [sys.executable, "-c", WORKER, str(tmp_path)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as worker:
        assert worker.stdout.readline() == b"saved\n"
        (child,) = writer_processes(worker.pid)
        # Stopped, it cannot notice its pipe closing: only the kernel can end it.
        os.kill(child, signal.SIGSTOP)
        worker.kill()

    def has_ended():
        try:
            return "\nState:\tZ" in Path(f"/proc/{child}/status").read_text()
        except OSError:
            return True

    wait_for(has_ended, timeout=10)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("background", MODES)
def test_a_state_on_the_gpu_is_copied_before_save_returns(tmp_path, background):
    bench = Bench(tmp_path, background=background)
    weights = torch.zeros(2**24, device="cuda")
    with bench.saver() as saver:
        for step in (1, 2, 3):
            saver.save(Snapshot(step, {"model/w": weights.add_(1)}, {}))
        weights.zero_()
    for step in (1, 2, 3):
        assert read_checkpoint(bench.directory(step))[0].tensors["model/w"].eq(step).all()
