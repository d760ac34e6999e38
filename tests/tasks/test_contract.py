"""What every task must do. The schema lists them, so a new one needs an entry in `WORDS`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import pytest
import torch

from tests.data.masks import write_pairs
from tests.data.series import write_wide
from tests.launcher import train
from tests.models.text import tiny
from tests.support import events, rows, summary
from tests.tasks.making import PARTS, QUICK, numbers, read_csv, table_words, weights_of, write_table
from tests.tasks.seq2seq import tiny as translating
from tests.tasks.similarity.pairs import positive_pairs, write_rows
from tests.tasks.tagging.sentences import sentences, write_conll
from trainer.builder.trained import open_trained
from trainer.config.request import load_request
from trainer.runtime.calling import call
from trainer.schema.run import RunSpec
from trainer.tasks.losses import example_losses

MLP = "model={type:mlp,hidden:[8],dropout:0.1}"
GPT = "model={type:gpt,layers:1,width:8,heads:1}"
TEXT = "data.path=train.txt", "data.valid=valid.txt", "data.context=8"
WORDS = {
    "classification": (*table_words("kind"), "task=classification", MLP),
    "multilabel": (*table_words("tags"), "task=multilabel", MLP),
    "regression": (*table_words("amount"), "task=regression", MLP),
    "multi": (
        *table_words("", "kind", "tags", "amount"),
        "data.label=[kind,tags,amount]",
        "task={type:multi,labels:{tags:{kind:multilabel},amount:{loss:quantile}}}",
        MLP,
    ),
    "language_model": (*TEXT, "task=language_model", GPT),
    "preference": ("data.path=pairs.jsonl", "data.context=64", "data.pack=false", GPT),
    "tagging": ("data.path=train.conll", "data.context=16", "model.width=8"),
    "similarity": ("data.path=matches.csv", "data.context=16", "model.width=8"),
    "segmentation": ("data.path=cells", "data.flip=true", "model.channels=[4,4]"),
    "forecast": ("data.path=series.csv", "data.horizon=15", "task.loss=quantile"),
    "seq2seq": (
        "data.path=fr.jsonl",
        "data.label=fr",
        "model.name=./t5",
        "~callbacks.sample_answers",
    ),
    "from_model": (*table_words("amount"), "task=from_model", f"model._target_={PARTS}.OwnLoss"),
    "custom": (
        *table_words("amount"),
        f"task._target_={PARTS}.Pinball",
        f"model._target_={PARTS}.Interval",
    ),
}
# Plain SGD, as Adam would magnify the rounding of a gradient near 0.
COMMON = (*QUICK, "optimizer=sgd", "optimizer.lr=0.05", "sink.compile=false", "log_every=3")
STEPS = "steps=12"
TRUST = "trust_code=true"
TYPES = [
    node.model_fields["type"].default for node in get_args(RunSpec.model_fields["task"].annotation)
]


class Case(NamedTuple):
    home: Path
    words: tuple[str, ...]

    def fit(self, name, *words):
        train(*self.words, *COMMON, f"run_dir={name}", *words, cwd=self.home)
        return self.home / name

    @property
    def whole(self):
        return self.home / "whole"

    def open(self):
        return open_trained(load_request(["mode=eval", f"run_dir={self.whole}", TRUST]).spec)


@pytest.fixture(scope="module", params=[name for name in TYPES if name != "auto"])
def trained(request, tmp_path_factory):
    home = tmp_path_factory.mktemp(request.param)
    write_table(home / "train.csv")
    write_table(home / "valid.csv", rows=45, seed=1)
    lines = (home / "valid.csv").read_text().splitlines()
    (home / "new.csv").write_text("".join(",".join(line.split(",")[:3]) + "\n" for line in lines))
    (home / "train.txt").write_text("the cat sat on a mat\na rat ate the hat\n" * 25)
    (home / "valid.txt").write_text("a cat ate the rat on the mat\n" * 4)
    tiny.write_lines(home / "pairs.jsonl", tiny.pairs())
    if request.param == "tagging":  # it predicts a row for each word
        write_conll(home / "train.conll", sentences())
        (home / "new.csv").write_text("text\n" + "Bo Lind met Ada in the café in Oslo\n" * 5)
    if request.param == "similarity":
        write_rows(home / "matches.csv", positive_pairs())
        write_rows(home / "new.csv", positive_pairs(45, seed=1))
    if request.param == "segmentation":
        write_pairs(home / "cells" / "train", 40, [(9, 12)])
        write_pairs(home / "cells" / "val", 45, [(9, 12), (14, 11)], first=100)
        (home / "new.csv").write_text(
            "path\n" + "".join(f"cells/val/images/{at:02}.png\n" for at in range(45))
        )
    if request.param == "forecast":
        write_wide(home / "series.csv")
        write_wide(home / "new.csv", 70)  # 3 series of 15 steps each are 45 rows too
    if request.param == "seq2seq":
        translating.save(home / "t5")
        translating.write(home / "fr.jsonl", translating.sentences())
    case = Case(home, WORDS[request.param])
    case.fit("whole", STEPS)
    return case


@pytest.fixture
def case(trained, monkeypatch):
    monkeypatch.chdir(trained.home)
    return trained


def losses_logged(run_dir):
    logged = (row for row in rows(run_dir / "metrics.jsonl") if "train/loss" in row)
    return [{name: v for name, v in row.items() if name.startswith("train/")} for row in logged]


def assert_identical(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)
    assert summary(first)["metrics"] == summary(second)["metrics"]
    assert losses_logged(first) == losses_logged(second)


def assert_alike(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second))
    for ours, theirs in zip(losses_logged(first), losses_logged(second), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)


def test_a_stop_and_a_resume_change_no_bit(case):
    case.fit("parts", "steps=6")
    assert_identical(case.fit("parts", STEPS), case.whole)


def test_a_kill_among_two_workers_changes_no_bit(case):
    kill = "fault_tolerance.inject=[{kind:kill,step:8,rank:1}]"
    pair, killed = (
        case.fit(n, STEPS, "parallel.workers=2", *w) for n, w in [("a", ()), ("b", [kill])]
    )
    assert events(killed, "fault") and not events(pair, "fault")
    assert_identical(killed, pair)
    assert_alike(pair, case.whole)


def test_micro_batches_change_only_the_rounding(case):
    assert_alike(case.fit("micro", STEPS, "micro_batch_size=5"), case.whole)


def test_a_step_with_no_target_is_no_fault(case):
    """Only 2 of 120 rows have a weight, so most steps have nothing to learn from."""
    if "data.path=train.csv" not in case.words:
        pytest.skip("its data has no weights")
    header, *lines = Path("train.csv").read_text().splitlines()
    lines = [f"{line.rpartition(',')[0]},{int(at < 2)}" for at, line in enumerate(lines)]
    Path("sparse.csv").write_text("\n".join([header, *lines, ""]))
    words = [
        word.replace(",weight]", "]").replace("train.csv", "sparse.csv") for word in case.words
    ]
    sparse = Case(case.home, (*words, "data.weight=weight"))
    alone, pair = sparse.fit("alone", STEPS), sparse.fit("pair", STEPS, "parallel.workers=2")
    assert not events(alone, "fault") and not events(pair, "fault")
    assert summary(alone)["metrics"]["valid/loss"] is not None
    assert_alike(pair, alone)


def test_a_batch_with_no_target_counts_for_nothing(case):
    """Its examples have a weight of 0, or all places of their targets are left out."""
    opened = case.open()
    task, target = opened.task, opened.task.data.target
    shapes = {name: (field.shape, field.dtype) for name, field in task.data.inputs.items()}
    shapes[target.field] = (
        target.shape,
        "int64" if target.classes or target.vocabulary else "float32",
    )
    batch = {n: torch.ones(4, *shape, dtype=getattr(torch, t)) for n, (shape, t) in shapes.items()}
    if target.vocabulary:
        batch[target.field].fill_(-1)
    else:
        task.data, batch["weight"] = replace(task.data, weight="weight"), torch.zeros(4)
    sums, counts, terms = example_losses(task, call(opened.model, task.feed(batch)), batch)
    trained = [parameter for parameter in opened.model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(sums.sum(), trained)
    assert not any(tensor.any() for tensor in (sums, counts, *terms.values(), *gradients))


def test_eval_gives_the_scores_of_the_run(case, command):
    command("mode=eval", "run_dir=whole", TRUST, "output=scores.json")
    assert json.loads(Path("scores.json").read_text()) == summary(case.whole)["metrics"]


def test_predictions_need_no_label_and_the_exports_agree(case, command):
    if "model.name=./t5" in case.words:
        pytest.skip("it has no graph; tests/tasks/seq2seq has its predictions and folders")
    opened = case.open()
    for name in ("model.onnx", "model.pt2"):
        command("mode=export", "run_dir=whole", TRUST, f"output={name}")
    batch = {
        name: torch.ones(5, *field.shape, dtype=getattr(torch, field.dtype))
        for name, field in opened.task.data.inputs.items()
    }
    inputs = opened.task.feed(batch)
    paired = "data.path=pairs.jsonl" in case.words
    inputs = inputs[..., 0] if paired else inputs
    program = torch.export.load("model.pt2").module()
    torch.testing.assert_close(call(program, inputs), call(opened.model, inputs))

    named = [word for word in case.words if word.startswith("task._target_")]
    sources = ("run_dir=whole", TRUST), ("weights=model.onnx", *named)
    if opened.task.generates:
        asked = "mode=predict", "prompt=the", "generate.tokens=20", "generate.temperature=0"
        own, exported = (command(*asked, *source).partition("note: ")[0] for source in sources)
        assert own == exported and (paired or len(own) == len("the\n") + 20)
        return
    for name, source in zip(("own", "exported"), sources, strict=True):
        command("mode=predict", "input=new.csv", f"output={name}.csv", *source)
    command("mode=predict", "input=new.csv", "output=own.npz", *sources[0])
    own, exported, arrays = read_csv("own.csv"), read_csv("exported.csv"), np.load("own.npz")
    assert list(own) == list(exported)
    assert {len(column) for column in (*own.values(), *arrays.values())} == {45}
    for name, cells in own.items():
        if name in arrays and arrays[name].dtype.kind == "U":
            assert cells == exported[name] == arrays[name].tolist()
        else:
            np.testing.assert_allclose(numbers(exported[name]), numbers(cells), atol=1e-5)
            np.testing.assert_allclose(arrays.get(name, numbers(cells)), numbers(cells), atol=1e-5)
