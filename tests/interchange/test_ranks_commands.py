"""A folder of `rank_N/` in `mode=export`, `mode=inspect` and `model.init_from`."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.interchange.rank_folders import NAME, Cut, bits, deal, save, strategy_bytes
from tests.launcher import train
from tests.support import DIGITS, contents

CUTS = {
    "fc1.weight": Cut([2, 2], [0, -1], shard=2),
    "adam_m.fc1.weight": Cut([2, 2], [0, -1], shard=2),
    "fc1.bias": Cut([2, 2], [0]),
    "fc2.weight": Cut([2, 2], [-1, 0]),
}
SHAPES = dict(zip([*CUTS, "fc2.bias"], [(8, 64), (8, 64), (8,), (10, 8), (10,)], strict=True))
SOURCE = "input=ranks/", "strategy=strategy.ckpt"
NETWORK = f"data.path={DIGITS}", "data.label=label", "model=mlp", "model.hidden=[8]"


@pytest.fixture
def wholes(tmp_path):
    rng = np.random.default_rng(0)
    wholes = {name: rng.random(shape, np.float32) for name, shape in SHAPES.items()}
    save(tmp_path / "ranks", deal(wholes, CUTS))
    (tmp_path / "ranks/config.yaml").write_text("of: the job")
    (tmp_path / "strategy.ckpt").write_bytes(strategy_bytes(CUTS))
    return wholes


def test_an_export_is_whole_or_absent(command, wholes, tmp_path):
    assert "4 MindSpore ranks" in command("mode=export", *SOURCE, "output=whole.safetensors")
    assert bits(load_file(tmp_path / "whole.safetensors")) == bits(wholes)
    shutil.rmtree(tmp_path / "ranks/rank_3")
    printed = command("mode=export", *SOURCE, "output=part.safetensors", status=2)
    assert "A slice of fc1.weight is missing" in printed
    assert not (tmp_path / "part.safetensors").exists()


def test_inspection_shows_whole_shapes_and_names_a_damaged_rank(command, wholes, tmp_path):
    printed = command("mode=inspect", *SOURCE)
    assert "[8, 64]" in printed
    assert "all copies agree" in printed
    file = tmp_path / "ranks/rank_2" / NAME
    file.write_bytes(file.read_bytes()[:-5])
    assert f"rank_2/{NAME}" in command("mode=inspect", *SOURCE, status=1)


@pytest.mark.parametrize("config", ["config.yaml", "job.yaml"])
def test_an_export_replaces_no_rank_and_no_strategy(command, wholes, tmp_path, monkeypatch, config):
    (tmp_path / "ranks/config.yaml").rename(tmp_path / "ranks" / config)
    before = contents(tmp_path)
    monkeypatch.chdir(tmp_path / "ranks")
    for strategy, output in [
        ("../strategy.ckpt", f"rank_1/{NAME}"),
        ("../strategy.ckpt", "../strategy.ckpt"),
        ("..", "../strategy.ckpt"),
    ]:
        words = "mode=export", "input=.", f"strategy={strategy}", f"output={output}"
        assert "Choose another name" in command(*words, status=2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["mode=inspect", f"input=ranks/rank_0/{NAME}"], "it is a part"),
        (["mode=inspect", f"input=ranks/rank_0/{NAME}", SOURCE[1]], "It is for a folder"),
        (["mode=inspect", "input=ranks/rank_0"], "the folder that holds all the ranks"),
        (["mode=inspect", "input=strategy.ckpt"], "looks like a strategy file"),
        (["mode=inspect", SOURCE[0], "strategy=strategy.ckp"], "There is no such file"),
        ([*NETWORK, "mode=check", SOURCE[1]], "It is for: export, inspect"),
        (
            [*NETWORK, "mode=check", f"model.init_from=ranks/rank_0/{NAME}"],
            "init_from.strategy=FILE",
        ),
    ],
    ids=["part", "idle", "one_folder", "swapped", "absent", "mode", "warm_start"],
)
def test_a_wrong_command_is_told_the_way(command, wholes, words, message):
    assert message in " ".join(command(*words, status=2).split())


def test_a_run_starts_from_the_ranks_and_resumes_without_them(wholes, tmp_path):
    source = "model.init_from.path=ranks", "model.init_from.strategy=strategy.ckpt"
    words = *NETWORK, *source, "model.freeze=[fc1.*]", "sink.compile=false"
    train(*words, "steps=2", "run_dir=run", cwd=tmp_path)
    shutil.rmtree(tmp_path / "ranks")
    (tmp_path / "strategy.ckpt").unlink()
    train("run_dir=run", "steps=4", cwd=tmp_path)
    result = load_file(tmp_path / "run/model.safetensors")
    for name in ("fc1.weight", "fc1.bias"):
        assert result[name].tobytes() == wholes[name].tobytes()
