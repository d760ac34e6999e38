"""`checkpoint.deduplicate`: what has not changed is not written again."""

import errno
import os
import shutil

import pytest
import torch

from tests.checkpoint.stores import Bench, flip_bit, same, write_key
from trainer.checkpoint.format.encryption import optional_key
from trainer.checkpoint.reader import read_checkpoint
from trainer.state import Snapshot

MIB = 2**20


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def fine_tuned(step):
    tensors = {"model/backbone": noise(MIB // 4), "model/head": noise(100, seed=step)}
    return Snapshot(step, tensors, {})


def written(bench):
    return [row["bytes_written"] for row in bench.events("checkpoint_saved")]


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_frozen_tensor_is_written_once_and_outlasts_pruning(tmp_path, encrypted):
    key_file = write_key(tmp_path / "key") if encrypted else None
    bench = Bench(tmp_path / "run", deduplicate=True, keep=1, key_file=key_file)
    for step in (1, 2, 3):
        bench.save(fine_tuned(step))
    first, *later = written(bench)
    assert first > MIB
    assert max(later) < 4000
    assert bench.steps() == [3]
    alone = shutil.copytree(bench.directory(3), tmp_path / "alone")
    assert same(read_checkpoint(alone, optional_key(key_file))[0], fine_tuned(3))


def test_only_the_changed_blocks_of_an_embedding_are_written(tmp_path):
    bench, table = Bench(tmp_path, deduplicate=True), noise(2**15 + 3, 64)
    bench.save(Snapshot(1, {"model/table": table}, {}))
    table[[5, -1]] += 1
    bench.save(Snapshot(2, {"model/table": table}, {}))
    first, second = written(bench)
    assert first > 8 * MIB
    assert 1.9 * MIB < second < 2.1 * MIB
    assert torch.equal(bench.restore().tensors["model/table"], table)


def test_best_weights_share_the_files_of_the_present_or_the_last_weights(tmp_path):
    bench = Bench(tmp_path, deduplicate=True)
    for step in (1, 2):
        tensors = {"model/w": noise(MIB // 4, seed=step), "best/w": noise(MIB // 4, seed=1)}
        bench.save(Snapshot(step, tensors, {}))
        assert same(bench.restore(), Snapshot(step, tensors, {}))
    assert all(MIB < size < 1.1 * MIB for size in written(bench))


def test_damage_is_not_handed_on(tmp_path):
    bench = Bench(tmp_path, deduplicate=True).save(fine_tuned(1))
    flip_bit(max(bench.directory(1).iterdir(), key=lambda path: path.stat().st_size))
    assert same(bench.save(fine_tuned(2)).restore(), fine_tuned(2))


def test_a_new_key_shares_nothing_with_the_old_files(tmp_path):
    for step, digit in enumerate([None, "a", "b"]):
        key_file = digit and write_key(tmp_path / "key", digit)
        bench = Bench(tmp_path / "run", deduplicate=True, key_file=key_file)
        assert same(bench.save(fine_tuned(step)).restore(), fine_tuned(step))
        assert written(bench)[0] > MIB


def test_without_hard_links_everything_is_written(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    bench = Bench(tmp_path, deduplicate=True).save(fine_tuned(1), fine_tuned(2))
    assert min(written(bench)) > MIB
    assert same(bench.restore(), fine_tuned(2))


def test_by_default_checkpoints_share_nothing(tmp_path):
    Bench(tmp_path).save(fine_tuned(1), fine_tuned(2))
    assert {path.stat().st_nlink for path in tmp_path.rglob("*.safetensors")} == {1}
