"""A large embedding table is saved as the rows that have changed."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.checkpoint.stores import MODES, Bench, flip_bit, rewrite_manifest, same, write_key
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.regions import Slice
from trainer.checkpoint.reader import Reader, load
from trainer.state import RowChanges, Snapshot

ROWS, WIDTH = 2000, 32
WHOLE = ROWS * WIDTH * 4


class Table:
    """A state whose steps each change a few rows."""

    def __init__(self):
        self._draw = torch.Generator().manual_seed(0)
        self.values = torch.randn(ROWS, WIDTH, generator=self._draw)
        self._changes = RowChanges(torch.zeros(ROWS, dtype=torch.int32))
        self.copies = {}

    def step(self, step, count=10):
        rows = torch.randint(ROWS, (count,), generator=self._draw)
        self.values[rows] += 1
        self._changes.note(rows)
        tensors = {"model/table": self.values, "model/bias": torch.full((2,), float(step))}
        self.copies[step] = Snapshot(step, {n: t.clone() for n, t in tensors.items()}, {})
        return Snapshot(step, tensors, {}, {"model/table": self._changes})


def written(bench):
    return [event["bytes_written"] for event in bench.events("checkpoint_saved")]


def saved(bench, steps, table=None):
    table = table or Table()
    with bench.saver() as saver:
        for step in steps:
            saver.save(table.step(step))
    return table


@pytest.mark.parametrize(("background", "encrypted"), [(m, m == "thread") for m in MODES])
def test_each_checkpoint_is_whole_and_only_the_first_two_write_it_all(
    tmp_path, background, encrypted
):
    key = write_key(tmp_path / "key") if encrypted else None
    bench = Bench(tmp_path / "run", background=background, key_file=key)
    table = saved(bench, range(1, 24))
    assert min(written(bench)[:2]) > WHOLE > 6 * max(written(bench)[2:])
    assert bench.steps() == [21, 22, 23]
    for step in (23, 22, 21):
        assert len(bench.manifest(step)["files"]) <= 10
        assert same(bench.restore(), table.copies[step])
        shutil.rmtree(bench.directory(step))


def test_no_one_damaged_file_loses_the_run(tmp_path):
    table = saved(Bench(tmp_path / "run"), range(1, 7))
    for number, path in enumerate(sorted(tmp_path.glob("run/checkpoints/step-6/table-*"))):
        bench = Bench(tmp_path / str(number))
        saved(bench, range(1, 7))
        flip_bit(sorted(bench.directory(6).glob("table-*"))[number])
        assert same(bench.restore(), table.copies[5]), path
    assert number == 2


@pytest.mark.parametrize("silent", [False, True])
def test_damage_is_not_handed_on(tmp_path, silent):
    bench, table = Bench(tmp_path), Table()
    with bench.saver() as saver:
        saver.save(table.step(1))
        saver.save(table.step(2))
        status = (path := bench.file(1, "table-0")).stat()
        flip_bit(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + (not silent)))
        saver.save(table.step(3), required=silent)
    assert same(bench.restore(), table.copies[3])


def test_a_step_saved_again_and_a_table_that_changes_all_over(tmp_path):
    bench, table = Bench(tmp_path, background="thread"), Table()
    with bench.saver() as saver:
        for step in (1, 2, 3):
            saver.save(table.step(step))
        saver.save(table.step(3, count=0), required=True)
        assert same(bench.restore(), table.copies[3])
        saver.save(table.step(4, count=3 * ROWS))
    assert [size > WHOLE for size in written(bench)] == [True, True, False, False, True]
    assert [bench.manifest(step)["version"] for step in (3, 4)] == [3, 1]
    assert same(bench.restore(), table.copies[4])


def test_a_lone_checkpoint_builds_on_the_last_and_without_links_all_is_written(
    tmp_path, monkeypatch
):
    saved(bench := Bench(tmp_path / "lone", keep=1), (1, 2))
    assert written(bench)[1] < WHOLE / 10

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    table = saved(bench := Bench(tmp_path / "no links"), (1, 2, 3))
    assert min(written(bench)) > WHOLE
    assert same(bench.restore(), table.copies[3])


def test_a_mirror_is_sent_the_patches_alone(tmp_path):
    bench, table = Bench(tmp_path / "run", mirror=str(tmp_path / "mirror"), keep=9), Table()
    saved(bench, range(1, 7), table)
    sizes = {(s := path.stat()).st_ino: s.st_size for path in tmp_path.glob("mirror/**/table-*")}
    assert 2 * WHOLE < sum(sizes.values()) < 2.2 * WHOLE
    shutil.rmtree(bench.run.checkpoints)
    assert same(bench.restore(), table.copies[6])


def test_a_slice_is_read_with_its_patches(tmp_path):
    table = saved(bench := Bench(tmp_path), range(1, 8))
    region = (range(5, 900), range(1500, 1800)), (range(3, 9),)
    manifest = bench.store().checkpoint_dir.manifest(7)
    found = load(
        bench.directory(7), manifest, None, "model/", {"table": Slice((ROWS, WIDTH), region)}
    )
    expected = torch.cat([table.values[5:900], table.values[1500:1800]])[:, 3:9]
    assert torch.equal(found.tensors["model/table"], expected)


def test_a_patch_that_does_not_fit_its_tensor_is_damage(tmp_path):
    saved(bench := Bench(tmp_path), (1, 2, 3))
    fields = bench.manifest(3)
    fields["tensors"]["model/bias"]["patches"] = fields["tensors"]["model/table"].pop("patches")
    rewrite_manifest(bench.directory(3), fields)
    with pytest.raises(Damaged, match="does not have the type and shape"):
        Reader(bench.directory(3), bench.store().checkpoint_dir.manifest(3), None).verify()
