"""Checkpoints that several ranks write and read together."""

import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from tests.checkpoint.stores import Bench, flip_bit, same, same_tensors, tree, write_key
from tests.distributed.threads import Died, layout_on, slices_of, together, whole_state
from trainer.checkpoint import mirror
from trainer.checkpoint.checks import check_layout
from trainer.checkpoint.format.tensors import untie
from trainer.checkpoint.format.weights_file import read_safetensors
from trainer.checkpoint.reader import Reader, read_checkpoint
from trainer.checkpoint.result import write_result
from trainer.checkpoint.sharded import ShardGroup, restore_into, with_whole_weights
from trainer.checkpoint.writer import Writer
from trainer.errors import InputError, RunError
from trainer.layout.mesh import Mesh
from trainer.layout.placement import Cut, Layout, Placement
from trainer.state import MODEL, Snapshot

STORED = Path(__file__).parent / "version-1-sharded"
TWICE_SHARDED = Mesh(replicas=2, shard=2)
ALL_THREE = Mesh(pipeline=2, shard=2, tensor=2)


def state(step):
    return Snapshot(step, whole_state(step), {"step": step})


def shards_of(group, mesh, able=None):
    return ShardGroup(group, layout_on(mesh), group, able or range(mesh.size))


def saving(bench, mesh, *steps, able=None, **options):
    def save(group):
        with bench.saver() as saver:
            saver.shards = shards_of(group, mesh, able)
            for step in steps:
                own = slices_of(whole_state(step), saver.shards.layout, group.rank)
                saver.save(Snapshot(step, own, {"step": step}), **options)

    return save


def save(bench, mesh, *steps, **options):
    assert together(mesh.size, saving(bench, mesh, *steps, **options)) == [None] * mesh.size


def assert_restores(bench, mesh, step, able=None):
    layout = layout_on(mesh)

    def restore(group):
        tensors = slices_of(whole_state(0), layout, group.rank)
        return restore_into(tensors, bench.store(), shards_of(group, mesh, able))

    for rank, found in enumerate(together(mesh.size, restore)):
        own = slices_of(whole_state(step), layout, rank)
        assert same(found, Snapshot(step, own, {"step": step})), (mesh, rank)


def random_mesh(chance):
    while (mesh := Mesh(*(chance.randint(1, 3) for _ in range(4)))).size > 8 or mesh.size < 2:
        pass
    return mesh


def bytes_by_rank(bench, step):
    """A rank's files end in the leader's number plus its own."""
    sizes = Counter()
    for path in bench.directory(step).glob("*.safetensors"):
        number = int(path.name.split(".")[1], 16)
        sizes[number] += sum(tensor.nbytes for tensor in read_safetensors(path)[0].values())
    return [sizes[number] for number in sorted(sizes)]


def state_bytes():
    return sum(tensor.nbytes for tensor in untie(whole_state(0))[0].values())


@pytest.mark.parametrize("seed", range(12))
def test_any_layout_resumes_on_any_other(tmp_path, seed):
    chance = random.Random(seed)
    bench = Bench(
        tmp_path / "run",
        background=chance.choice(["none", "thread"]),
        deduplicate=chance.random() < 0.5,
        key_file=write_key(tmp_path / "key") if seed % 2 else None,
    )
    save(bench, random_mesh(chance), 1, 2)
    assert bench.names() == ["step-1", "step-2"]
    assert_restores(bench, random_mesh(chance), 2)
    assert same(bench.restore(), state(2))

    bench.save(state(3))
    assert_restores(bench, random_mesh(chance), 3)


def test_each_rank_can_write_from_a_process_of_its_own(tmp_path):
    bench = Bench(tmp_path / "run", background="process", key_file=write_key(tmp_path / "key"))
    save(bench, Mesh(tensor=2), 1)
    assert same(bench.restore(), state(1))
    assert not list(bench.run.path.rglob("*.safetensors"))


@pytest.mark.parametrize("mesh", [TWICE_SHARDED, ALL_THREE, Mesh(replicas=3, tensor=2)], ids=str)
def test_each_value_is_written_once_and_read_once(tmp_path, mesh, monkeypatch):
    bench, read, fill = Bench(tmp_path / "run"), [], Reader.fill
    save(bench, mesh, 1)
    assert sum(bytes_by_rank(bench, 1)) == state_bytes()

    def counted(reader, targets):
        read.extend(target.tensor.nbytes for target in targets.values())
        fill(reader, targets)

    monkeypatch.setattr(Reader, "fill", counted)
    assert_restores(bench, mesh, 1)
    assert sum(read) == state_bytes()


def test_the_holders_of_a_slice_share_its_writing(tmp_path):
    bench, longest_row = Bench(tmp_path / "run"), 6 * 4
    save(bench, TWICE_SHARDED, 1)
    written = bytes_by_rank(bench, 1)
    for one, other in TWICE_SHARDED.groups("replicas"):
        assert abs(written[one] - written[other]) <= 2 * longest_row


def test_ranks_that_cannot_see_the_run_leave_it_to_their_replicas(tmp_path):
    bench = Bench(tmp_path / "run")
    save(bench, TWICE_SHARDED, 1, able={0, 1})
    assert len(bytes_by_rank(bench, 1)) == 2
    assert_restores(bench, TWICE_SHARDED, 1, able={0, 1})


def test_damage_to_any_ranks_file_sends_all_ranks_to_the_checkpoint_before(tmp_path):
    sound = Bench(tmp_path / "sound")
    save(sound, Mesh(shard=3), 1, 2)
    for path in sound.directory(2).iterdir():
        bench = Bench(shutil.copytree(sound.run.path, tmp_path / path.name))
        flip_bit(bench.directory(2) / path.name)
        assert_restores(bench, TWICE_SHARDED, 1)
        assert bench.names() == ["damaged-step-2", "step-1"]
        assert path.name in bench.events("checkpoint_damaged")[0]["message"]


def test_a_share_that_cannot_be_written_fails_the_whole_save(tmp_path, monkeypatch):
    bench, write = Bench(tmp_path / "run", background="thread", keep=1), Writer.write
    save(bench, TWICE_SHARDED, 1)
    before = tree(bench.run.path)

    def full_on_one(writer, save):
        if save.shard.rank == 2:
            raise OSError("No space left on device")
        return write(writer, save)

    monkeypatch.setattr(Writer, "write", full_on_one)
    save(bench, TWICE_SHARDED, 2)
    errors = together(4, saving(bench, TWICE_SHARDED, 3, required=True))
    assert all(isinstance(error, RunError) and "No space" in str(error) for error in errors)
    assert [row["step"] for row in bench.events("checkpoint_failed")] == [2, 3]
    assert tree(bench.run.path) == before


def test_a_save_that_a_rank_does_not_live_to_finish_is_absent(tmp_path):
    bench, mesh = Bench(tmp_path / "run", background="thread", keep=1), Mesh(shard=2)
    save(bench, mesh, 1)
    # It hears of the save, writes its files, and dies before it can say so.
    leader, victim = together(2, saving(bench, mesh, 2), lives={1: 2})
    assert leader is None and isinstance(victim, Died)
    assert [row["step"] for row in bench.events("checkpoint_abandoned")] == [2]
    assert bench.names() == ["step-1"]


def test_slices_come_back_from_the_mirror(tmp_path):
    bench = Bench(tmp_path / "run", mirror=str(tmp_path / "mirror"))
    bench.run.config.write_text("{}")
    save(Bench(bench.run.path), ALL_THREE, 1)
    mirror.update(bench.run, bench.spec, bench.emit)
    shutil.rmtree(bench.run.checkpoints)
    assert_restores(bench, Mesh(shard=3), 1)


@pytest.mark.parametrize("encrypted", [False, True])
def test_the_result_has_the_bytes_that_one_worker_would_write(tmp_path, encrypted):
    key_file = write_key(tmp_path / "key") if encrypted else None
    split, alone = (Bench(tmp_path / name, key_file=key_file) for name in ("split", "alone"))
    layout = layout_on(ALL_THREE)

    def write(group):
        own = Snapshot(1, slices_of(whole_state(1), layout, group.rank), {}).under(MODEL)
        with_whole_weights(own, layout, group, lambda w: write_result(split.run, split.spec, w, 1))

    assert together(8, write) == [None] * 8
    write_result(alone.run, alone.spec, state(1).under(MODEL), 1)
    assert tree(split.run.path) == tree(alone.run.path) != {}


def test_a_layout_is_refused_when_its_manifest_would_not_fit():
    def layout(mesh, rows=8192):
        placement = Placement((rows, 8192), (Cut("tensor", 1), Cut("shard", 0)))
        return Layout(mesh, {f"model/layers.{n}.weight": placement for n in range(2800)})

    check_layout(layout(Mesh(replicas=128, shard=16, tensor=8)))
    check_layout(layout(Mesh(shard=1024), rows=16))
    with pytest.raises(InputError, match=r"manifest takes \d{3} MiB"):
        check_layout(layout(Mesh(shard=1024)))


def test_slices_that_were_stored_once_are_still_read(tmp_path):
    """Eight ranks wrote the checkpoint, and the library the other file. Never regenerate them."""
    expected = read_safetensors(STORED / "expected.safetensors")[0]
    snapshot, manifest = read_checkpoint(STORED / "checkpoints/step-7")
    assert manifest.sliced
    assert same_tensors(snapshot.tensors, expected)
