"""The result file, and the weights that `weights=` chooses."""

import pytest
from safetensors.torch import load_file

from tests.checkpoint.stores import Bench, flip_bit, same_tensors, state, tree, write_key
from trainer.checkpoint import reader
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.result import discard_result, read_weights, write_result
from trainer.errors import InputError
from trainer.state import Snapshot


def weights(step, prefix="model/"):
    return state(step).under(prefix)


def read(bench, which):
    return read_weights(bench.run, bench.spec, which)


@pytest.mark.parametrize("encrypted", [False, True])
def test_equal_weights_give_equal_bytes_and_come_back_tied(tmp_path, encrypted):
    key_file = write_key(tmp_path / "key") if encrypted else None
    one, two = (Bench(tmp_path / name, key_file=key_file) for name in "ab")
    write_result(one.run, one.spec, weights(4), 4)
    write_result(two.run, two.spec, dict(reversed(weights(4).items())), 4)
    assert tree(one.run.path) == tree(two.run.path)
    assert list(tree(one.run.path)) == ["model.safetensors" + ".enc" * encrypted]
    tensors, description = read(one, None)
    assert same_tensors(tensors, weights(4))
    assert tensors["head"] is tensors["embed"]
    assert description == "the run's result, of step 4"


def test_other_weights_never_get_the_same_salt(tmp_path):
    bench = Bench(tmp_path / "run", key_file=write_key(tmp_path / "key"))
    paths = (write_result(bench.run, bench.spec, weights(seed), 4) for seed in (1, 2))
    assert len({path.read_bytes()[:64] for path in paths}) == 2


def test_the_library_reads_it_and_damage_is_found(tmp_path):
    bench = Bench(tmp_path)
    path = write_result(bench.run, bench.spec, weights(1), 1)
    assert same_tensors(load_file(path), {n: t for n, t in weights(1).items() if n != "head"})
    content = path.read_bytes()
    for offset in (-1, 0, content.index(b"bias")):
        path.write_bytes(content)
        flip_bit(path, offset)
        with pytest.raises(Damaged, match="weights=last"):
            read(bench, None)


def test_an_encrypted_result_replaces_a_plain_one_and_needs_its_key(tmp_path):
    plain = Bench(tmp_path / "run")
    keyed = Bench(tmp_path / "run", key_file=write_key(tmp_path / "key"))
    for bench in (plain, keyed):
        write_result(bench.run, bench.spec, weights(1), 1)
    assert not plain.run.model.exists()
    with pytest.raises(InputError, match=r"checkpoint\.key_file"):
        read(plain, None)


def test_each_choice(tmp_path):
    bench = Bench(tmp_path).save(2, 4)
    assert same_tensors(read(bench, None)[0], weights(4))
    bench.save(6, pinned=True)
    write_result(bench.run, bench.spec, weights(5), 5)
    assert same_tensors(read(bench, None)[0], weights(5))
    assert same_tensors(read(bench, "last")[0], weights(6))
    assert same_tensors(read(bench, 2)[0], weights(2))
    assert same_tensors(read(bench, "best")[0], weights(6, "best/"))
    assert read(bench, "best")[1] == "the best weights, of step 5"
    with pytest.raises(InputError, match=r"weights=3: .* 2, 4, 6\."):
        read(bench, 3)


def test_a_result_that_training_has_passed_is_not_used(tmp_path):
    bench = Bench(tmp_path).save(2, pinned=True)
    write_result(bench.run, bench.spec, weights(1), 1)
    assert read(bench.save(3), None)[1] == "the checkpoint of step 3"
    discard_result(bench.run)
    assert not bench.run.model.exists()


def test_weights_that_do_not_exist_yet_are_refused(tmp_path):
    bench = Bench(tmp_path)
    with pytest.raises(InputError, match="no checkpoint yet"):
        read(bench, None)
    bench.save(Snapshot(1, state(1).tensors, {"best_step": None}))
    with pytest.raises(InputError, match=r"weights=best: .*no evaluation"):
        read(bench, "best")


def test_a_reader_names_damage_and_moves_nothing(tmp_path):
    bench = Bench(tmp_path).save(1, 2)
    flip_bit(bench.file(2))
    before = tree(tmp_path)
    assert read(bench, "last")[1] == "the checkpoint of step 1; step 2 is damaged"
    with pytest.raises(Damaged, match="step-2 is damaged"):
        read(bench, 2)
    assert tree(tmp_path) == before
    flip_bit(bench.file(1))
    with pytest.raises(Damaged, match="No checkpoint"):
        read(bench, None)


@pytest.mark.parametrize("step", [1, 2], ids=["replaced", "pruned"])
def test_a_checkpoint_that_goes_while_it_is_read_is_no_damage(tmp_path, monkeypatch, step):
    bench, load = Bench(tmp_path, keep=1).save(1), reader.load

    def overtaken(*arguments):
        monkeypatch.undo()
        bench.save(state(step, seed=9))
        return load(*arguments)

    monkeypatch.setattr(reader, "load", overtaken)
    tensors, description = read(bench, "last")
    assert same_tensors(tensors, weights(9))
    assert description == f"the checkpoint of step {step}"
