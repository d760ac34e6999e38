"""Damage is found, named and set aside; a hostile manifest gets no further than an error."""

import copy
import hashlib
import os
import random
import shutil
import time
import tracemalloc

import pytest

from tests.checkpoint.stores import Bench, flip_bit, rewrite_manifest, same, state, tree, write_key
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.manifest import NewerFormat, parse_manifest, with_hash_line
from trainer.checkpoint.reader import read_checkpoint
from trainer.errors import InputError, RunError

HARMS = {
    "flipped bit": lambda path: flip_bit(path, path.stat().st_size // 2),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "grown": lambda path: os.truncate(path, 2**34),
    "missing": lambda path: path.unlink(),
    "a directory": lambda path: (path.unlink(), path.mkdir()),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.parametrize("stem", ["model", "optimizer", "manifest"])
@pytest.mark.parametrize("harm", HARMS)
def test_the_newest_good_checkpoint_is_used(tmp_path, harm, stem, encrypted):
    key_file = write_key(tmp_path / "key") if encrypted else None
    bench = Bench(tmp_path / "run", key_file=key_file).save(1, 2)
    victim = bench.file(2, stem)
    HARMS[harm](victim)
    left = sorted(path.name for path in bench.directory(2).iterdir())

    assert same(bench.restore(), state(1))
    (event,) = bench.events("checkpoint_damaged")
    assert victim.name in event["message"]
    assert bench.names() == ["damaged-step-2", "step-1"]
    bench.save(2, 3, 4, 5)
    aside = bench.run.checkpoints / "damaged-step-2"
    assert sorted(path.name for path in aside.iterdir()) == left
    shutil.rmtree(aside)


def test_with_no_good_checkpoint_the_run_never_starts_over(tmp_path):
    bench = Bench(tmp_path).save(1, 2)
    flip_bit(bench.file(1))
    flip_bit(bench.file(2, "manifest"))
    for _ in range(2):
        with pytest.raises(RunError, match=r"No checkpoint .* damaged-step-1, damaged-step-2"):
            bench.restore()


def test_a_step_can_be_damaged_twice_and_saved_over(tmp_path):
    bench = Bench(tmp_path)
    for _ in range(2):
        flip_bit(bench.save(1).file(1, "manifest"))
    assert same(bench.save(1).restore(), state(1))
    assert bench.names() == ["damaged-step-1", "damaged-step-1.2", "step-1"]


def test_a_checkpoint_under_another_steps_name_is_not_believed(tmp_path):
    bench = Bench(tmp_path).save(1, 2)
    bench.directory(1).rename(bench.directory(3))
    assert same(bench.restore(), state(2))
    assert "that of step 1" in bench.events("checkpoint_damaged")[0]["message"]


def test_every_flipped_bit_of_a_manifest_is_damage(tmp_path):
    content = Bench(tmp_path).save(1).file(1, "manifest").read_bytes()
    for position in range(len(content) * 8):
        changed = bytearray(content)
        changed[position // 8] ^= 1 << position % 8
        with pytest.raises(Damaged):
            parse_manifest(bytes(changed), "here")


@pytest.mark.parametrize("change", [{"version": 4}, {"layout": {"kind": "sharded", "ranks": 2}}])
def test_a_newer_format_is_refused_and_left_alone(tmp_path, change):
    bench = Bench(tmp_path, keep=1).save(2)
    rewrite_manifest(bench.directory(2), bench.manifest(2) | change)
    before = tree(bench.directory(2))
    with pytest.raises(NewerFormat, match="Upgrade train"):
        bench.restore()
    bench.save(2, 3)
    assert tree(bench.directory(2)) == before
    assert [row["step"] for row in bench.events("checkpoint_failed")] == [2]


def test_an_added_field_is_no_newer_format(tmp_path):
    bench = Bench(tmp_path).save(1)
    rewrite_manifest(bench.directory(1), bench.manifest(1) | {"host": "node-7"})
    assert same(bench.restore(), state(1))


@pytest.mark.parametrize(
    "place", ["../../../{name}", "{outside}/{name}", "../step-1/{name}", "./{name}", "{name}\n"]
)
def test_no_manifest_can_point_outside_its_directory(tmp_path, place):
    bench = Bench(tmp_path / "run", keep=1, deduplicate=True).save(1)
    name, manifest = bench.file(1).name, bench.manifest(1)
    # The file is really there and has the right hash: only its place is wrong.
    shutil.copy(bench.file(1), tmp_path / name)
    target = place.format(name=name, outside=tmp_path)
    manifest["files"][target] = manifest["files"].pop(name)
    for tensor in manifest["tensors"].values():
        for piece in tensor["pieces"]:
            piece["file"] = target if piece["file"] == name else piece["file"]
    rewrite_manifest(bench.directory(1), manifest)

    with pytest.raises(Damaged, match="no part of a checkpoint"):
        read_checkpoint(bench.directory(1))
    bench.save(state(2, seed=1), 3)
    assert (tmp_path / name).stat().st_nlink == 1


@pytest.mark.parametrize("stem", ["model", "manifest"])
def test_a_symbolic_link_is_not_followed(tmp_path, stem):
    bench = Bench(tmp_path / "run").save(1)
    path = bench.file(1, stem)
    path.symlink_to(path.rename(tmp_path / "outside"))
    with pytest.raises(Damaged, match="symbolic link"):
        read_checkpoint(bench.directory(1))


def test_a_small_file_cannot_unfold_into_a_huge_tensor(tmp_path):
    bench = Bench(tmp_path).save(1)
    manifest = bench.manifest(1)
    manifest["tensors"]["model/embed"]["pieces"] *= 1000
    manifest["tensors"]["model/embed"]["shape"][0] *= 1000
    rewrite_manifest(bench.directory(1), manifest)
    with pytest.raises(Damaged, match="uses a piece twice"):
        read_checkpoint(bench.directory(1))


@pytest.mark.parametrize(
    "members",
    ['"a": ' + "[" * 100_000, '"version": ' + "9" * 100_000 + "}", '"version": true}', "}", ""],
    ids=["deep", "long number", "boolean version", "no member", "nothing"],
)
def test_nonsense_with_a_correct_hash_is_damage(members):
    with pytest.raises(Damaged):
        parse_manifest(with_hash_line(members), "here")


ODD_VALUES = [
    *(None, True, -1, 0, 1, 2**63, 10**30, 0.5, float("nan"), float("inf")),
    *("", "..", "/", "\0", "\ud800", "F64", "model/bias", "embed", "0" * 32, "x" * 5000),
    *([], {}, [[]], [2**62, 2**62], [0, 2**62], {"file": "..", "key": ""}),
]


def mutate(node, chance):
    """Replace, remove, repeat or rename one member, at any depth."""
    key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and chance.random() < 0.85:
        return mutate(node[key], chance)
    action = chance.choice(["replace", "replace", "remove", "repeat"])
    if action == "replace":
        node[key] = copy.deepcopy(chance.choice(ODD_VALUES))
    elif action == "remove":
        del node[key]
    elif isinstance(node, list):
        node.append(node[key])
    else:
        node[str(chance.choice(ODD_VALUES))] = node[key]
    return None


def test_fuzzed_checkpoints_end_in_clear_errors_in_bounded_time_and_memory(tmp_path):
    bench = Bench(tmp_path).save(1)
    directory, original, model = bench.directory(1), bench.manifest(1), bench.file(1)
    content, chance, refused, slowest = model.read_bytes(), random.Random(0), 0, 0.0
    tracemalloc.start()
    try:
        for _ in range(1500):
            manifest, changed = copy.deepcopy(original), bytearray(content)
            # Hashes are put right, or nothing would get past them to the parsers.
            if chance.random() < 0.3:
                for _ in range(chance.randint(1, 3)):
                    changed[chance.randrange(len(changed) - 60)] = chance.choice(b'09[]{}",F\0\xff')
                manifest["files"][model.name]["sha256"] = hashlib.sha256(changed).hexdigest()
            else:
                for _ in range(chance.randint(1, 3)):
                    mutate(manifest, chance)
            model.write_bytes(changed)
            rewrite_manifest(directory, manifest)
            began = time.process_time()
            try:
                snapshot, _ = read_checkpoint(directory)
            except (RunError, InputError) as error:
                assert 0 < len(str(error).encode()) < 1000
                refused += 1
            else:
                assert sum(tensor.nbytes for tensor in snapshot.tensors.values()) < 1000
            slowest = max(slowest, time.process_time() - began)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1000 < refused < 1500
    assert slowest < 2
    assert peak < 16 * 2**20
