"""`mode=check` under a layout: the plan, and what is refused."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.parallel.ranks import GPT, MLP, PIPELINE, RESIDUAL, SHARD, TABLE, TENSOR, on_ranks
from trainer.cli import main


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        returned, printed = main.run(["mode=check", "device=cpu", *words]), capsys.readouterr()
        assert returned == status, printed.err
        return printed.err if status else printed.out

    return run


def test_a_plan_for_1024_ranks_needs_no_worker_and_no_memory(check, tmp_path, monkeypatch):
    monkeypatch.delattr("os.fork")
    model = ("model.layers=4", "model.width=32768", "model.heads=64", "batch_size=256")
    mesh = ("parallel.tensor=8", "parallel.pipeline=4", "parallel.shard=16")
    said = check(*GPT, *model, *mesh, "parallel.nodes=128", "parallel.workers=8", "output=a.json")
    assert "pipeline 4 × replicas 2 × shard 16 × tensor 8" in said
    assert (
        "blocks.1.fc2.weight [32768, 131072]: stage 1, dim 1 by tensor, dim 0 by shard; "
        "128 slices on ranks [256, 384], [257, 385] and 126 more"
    ) in said
    assert re.search(r"ranks 256 to 511\n +to train: .*weights 402\.7 MB.*\n +to predict: ", said)

    layout = json.loads((tmp_path / "a.json").read_text())
    assert layout["first_layers"] == [f"blocks.{n}" for n in range(4)]
    assert layout["tensors"]["head.weight"]["stages"] == [0, 3]
    assert layout["tensors"]["blocks.1.fc2.weight"]["slices"][9] == {
        "region": "2048:4096,16384:32768",
        "ranks": [265, 393],
    }
    assert [rank["rank"] for rank in layout["ranks"]] == list(range(1024))
    rank = layout["ranks"][265]
    assert rank["place"] == {"pipeline": 1, "replicas": 0, "shard": 1, "tensor": 1}
    weights = 4 * (12 * 32768**2 // 128 + 2 * 32768 // 16)
    assert rank["train"]["weights"] == rank["predict"]["weights"] == weights
    assert rank["train"]["optimizer"] == 2 * weights
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_layers_that_are_placed_alike_share_a_line(check):
    said = check(*GPT, "model.layers=6", PIPELINE)
    assert re.findall(r"(\S+(?: to \S+)?)\.fc1\.weight .*: (stage \d)", said) == [
        ("blocks.{0 to 2}", "stage 0"),
        ("blocks.{3 to 5}", "stage 1"),
    ]


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("within", None),
        ("across", "applies softmax to outputs that are divided"),
        ("summed", "applies cumsum to outputs that are divided"),
        ("gated", "only a part of its gradient"),
    ],
)
def test_patterns_that_would_train_another_model_are_refused(check, between, expected):
    model = (*TABLE, "model._target_=tests.parallel.networks.Heads", f"model.between={between}")
    layout = (TENSOR, "parallel.columns=[up]", "parallel.rows=[down]")
    said = check(*model, *layout, status=2 if expected else 0)
    assert (expected or "up.weight [12, 64]: dim 0 by tensor") in said


def test_a_resume_takes_the_workers_that_its_new_layout_needs(check, tmp_path):
    released = Path(__file__).parents[1] / "checkpoint" / "version-1" / "run"
    run = f"run_dir={shutil.copytree(released, tmp_path / 'run')}"
    assert re.search(r"^workers +2\b", check(run, PIPELINE), re.MULTILINE)
    assert "does not divide the run's 1" in check(run, PIPELINE, "parallel.workers=1", status=2)


def held(rank):
    learner = rank.assembly.learner
    distinct = {tensor.data_ptr(): tensor.nbytes for tensor in learner.current.values()}
    return {
        "weights": sum(distinct.values()),
        "gradients": learner.weights.nbytes,
        "optimizer": sum(slot.nbytes for slot in learner.slots),
    }


def test_the_planned_bytes_are_those_that_ranks_hold(check, tmp_path):
    model = (*GPT, "model.freeze=['places.*']", "data.context=7")
    runs = [(*model, degree) for degree in (SHARD, TENSOR, PIPELINE)]
    for words, ranks in zip(runs, on_ranks(held, *runs), strict=True):
        check(*words, "output=a.json")
        planned = json.loads((tmp_path / "a.json").read_text())["ranks"]
        for rank, found in zip(planned, ranks, strict=True):
            assert found == {name: rank["train"][name] for name in found}


def test_replicas_have_a_layout_too(check, tmp_path):
    assert "One batch ran" in check(*MLP, "parallel.workers=3", "output=a.json")
    tensors = json.loads((tmp_path / "a.json").read_text())["tensors"]
    assert tensors["fc1.weight"]["slices"] == [{"region": "0:16,0:64", "ranks": [0, 1, 2]}]


@pytest.mark.parametrize(
    ("model", "layout", "expected"),
    [
        (GPT, ["parallel.tensor=3"], "3 does not divide model.heads=4"),
        (GPT, ["parallel.pipeline=4"], "It makes at most 2 stages"),
        (GPT, [SHARD, TENSOR, "parallel.workers=6"], "does not divide the run's 6"),
        ((*MLP, "model.hidden=[9]"), [TENSOR], "does not divide the 9 outputs of fc1"),
        ((*TABLE, "model=tabular"), [PIPELINE], "Name its layers in parallel.layers"),
        (RESIDUAL, [TENSOR], "Name its dense layers in parallel.columns"),
        (
            (
                *RESIDUAL,
                "model.mixes=true",
                "parallel.columns=['*.up']",
                "parallel.rows=['*.down']",
            ),
            [TENSOR],
            "blocks.0 applies softmax to outputs that are divided",
        ),
        (
            (*TABLE, "model._target_=tests.parallel.networks.Encoder", "parallel.columns=[Linear]"),
            [TENSOR],
            "uses the weight of encoder.layers.0.self_attn.out_proj without calling that layer",
        ),
        (
            (*RESIDUAL, "model.skip=true", "parallel.layers=['blocks.*']"),
            [PIPELINE],
            "a value from before blocks.1 is used in it or after it",
        ),
    ],
)
def test_an_impossible_layout_is_refused_with_some_that_work(check, model, layout, expected):
    refusal, _, nearest = check(*model, *layout, status=2).partition("nearest layouts that work:")
    assert expected in refusal
    suggestions = [line.split() for line in nearest.strip().splitlines()]
    assert suggestions
    plain = [word for word in model if not word.startswith("parallel.")]
    for words in suggestions:
        check(*plain, *words)


@pytest.mark.parametrize(
    ("words", "key"),
    [
        (["parallel.reproducible=true", "micro_batch_size=2"], "parallel.reproducible"),
        (["fault_tolerance.shrink=true"], "fault_tolerance.shrink"),
        (["optimizer._target_=torch.optim.NAdam"], "optimizer"),
        (["sink.compile=true"], "sink.compile"),
        (["parallel.columns=[fc1]"], "parallel.columns"),
        (["parallel.layers=[fc1]"], "parallel.layers"),
        ([PIPELINE, "parallel.layers=[fc9]"], "parallel.layers"),
        ([TENSOR, "parallel.columns=[activation1]"], "parallel.columns"),
        (["parallel.shard=1", TENSOR, "parallel.shard_weights=false"], "parallel.shard_weights"),
        (["output=a.txt"], "output"),
    ],
)
def test_what_a_layout_cannot_use_is_refused_by_key(check, words, key):
    assert re.search(rf"^  {key}\b", check(*MLP, SHARD, *words, status=2), re.MULTILINE)
