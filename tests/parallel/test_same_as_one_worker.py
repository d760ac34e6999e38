"""Under a layout, a run has the log and the state of one worker's, but for rounding."""

import numpy as np
import pytest
from torch import nn

from tests.models.text import samples
from tests.parallel.ranks import (
    GPT,
    LAYOUTS,
    MLP,
    PIPELINE,
    RESIDUAL,
    SGD,
    SHARD,
    TABLE,
    TENSOR,
    assert_follows,
    on_ranks,
    trained,
)

EACH = {"shard": (SHARD,), "tensor": (TENSOR,), "pipeline": (PIPELINE,)}
OPTIMIZER_ALONE = (SHARD, "parallel.shard_weights=false")
GROUPS = "optimizer.groups=[{match: 'fc1.*', lr: 0.02},{match: '*.bias', weight_decay: 0.3}]"
PATTERNS = {
    "shard": (SHARD,),
    "tensor": (TENSOR, "parallel.columns=['*.up']", "parallel.rows=['*.down']"),
    "gathered": (TENSOR, "parallel.columns=['*.up']"),
    "pipeline": (PIPELINE, "parallel.layers=['blocks.*']"),
}

# A run, its layouts and the tolerance. SGD shows a gradient of the wrong scale.
QUICK = {
    "gpt-sgd": ((*GPT, *SGD, "model.dropout=0.1"), LAYOUTS, 2e-5),
    "gpt-adamw": (GPT, LAYOUTS, 2e-4),
    "clipped": ((*GPT, *SGD, "optimizer.clip_norm=0.05", "recompute=true"), EACH, 2e-6),
    "mlp": (
        (*MLP, *SGD, GROUPS, "model.dropout=0.2", "ema.decay=0.5", "micro_batch_size=4"),
        EACH | {"optimizer": OPTIMIZER_ALONE},
        2e-5,
    ),
    # The second stage begins at a column layer, whose inputs' gradient comes out of a collective.
    "cut-layers": ((*MLP, *SGD, "model.hidden=[12,8,48,8]"), {"both": (TENSOR, PIPELINE)}, 2e-5),
    # Large enough for the faster kernels, on a processor that has them.
    "wide": ((*MLP, *SGD, "model.hidden=[512,64,8]"), EACH, 2e-5),
    "frozen": ((*MLP, "optimizer=rmsprop", "model.freeze=['fc1.*','fc2.*']"), EACH, 2e-5),
    "batch-norm": ((*MLP, *SGD, "model.norm=batch", "micro_batch_size=11"), EACH, 2e-5),
    # The same passes everywhere, as it is their sums that overflow.
    "fp16": (
        (*MLP, *SGD, "precision=fp16", "precision.init_loss_scale=4194304", "micro_batch_size=11"),
        EACH,
        2e-3,
    ),
    "steered": (
        (
            *(*MLP, "optimizer=adagrad", "eval_every=1", "callbacks.early_stopping.patience=2"),
            *("callbacks.early_stopping.min_delta=9", "callbacks.reduce_lr_on_plateau.patience=1"),
            "callbacks.reduce_lr_on_plateau.min_delta=9",
        ),
        {"pipeline": (PIPELINE,)},
        2e-5,
    ),
    "patterns": ((*RESIDUAL, *SGD), PATTERNS, 2e-5),
    # The block is gathered ahead all the same, and from the averaged weights.
    "skipping": (
        (
            *TABLE,
            *SGD,
            "model._target_=tests.parallel.networks.Skipping",
            "eval_every=2",
            "ema.decay=0.9",
        ),
        {"shard": (SHARD,)},
        2e-5,
    ),
    "encoder": (
        (*TABLE, *SGD, "model._target_=tests.parallel.networks.Encoder"),
        {"tensor": (TENSOR, "parallel.columns=['*.linear1']", "parallel.rows=['*.linear2']")},
        2e-5,
    ),
}


def trained_with_overlap(rank):
    """Also how many collectives were under way as each dense layer ran, forward and backward."""
    forward, backward = [], []

    def note(counts):
        counts.append(len(getattr(rank.group, "_under_way", ())))

    def watch(layer, _, output):
        if type(layer) is nn.Linear and output.requires_grad:
            note(forward)
            output.register_hook(lambda _: note(backward))

    with nn.modules.module.register_module_forward_hook(watch):
        return trained(rank), (forward, backward)


def run_all(runs):
    """By run and layout, what rank 0 returns."""
    commands = {
        (name, layout): (*words, "steps=4", *degrees)
        for name, (words, layouts, _) in runs.items()
        for layout, degrees in {None: (), **layouts}.items()
    }
    found = on_ranks(trained_with_overlap, *commands.values())
    return {key: ranks[0] for key, ranks in zip(commands, found, strict=True)}


def compare(runs, found):
    """By run and layout, rank 0's result, one worker's, and the tolerance."""
    return {key: (found[key][0], found[key[0], None][0], runs[key[0]][2]) for key in found}


def cases(runs):
    return [(name, layout) for name, (_, layouts, _) in runs.items() for layout in layouts]


@pytest.fixture(scope="module")
def quick_runs():
    return run_all(QUICK)


@pytest.fixture(scope="module")
def quick(quick_runs):
    return compare(QUICK, quick_runs)


@pytest.mark.parametrize(("name", "layout"), cases(QUICK))
def test_a_layout_gives_the_results_of_one_worker(quick, name, layout):
    assert_follows(*quick[name, layout])


def test_gathers_and_reductions_are_under_way_while_a_block_computes(quick_runs):
    _, (forward, backward) = quick_runs["gpt-adamw", "shard"]
    # Of two blocks with four dense layers each, the first runs as the second is gathered. Backward,
    # the second runs as the first is gathered, and the first as the second is reduced.
    assert forward[:8] == [1, 1, 1, 1, 0, 0, 0, 0]
    assert min(backward[:8]) >= 1


def test_the_runs_do_what_they_are_there_for(quick):
    (rows, state), (_, unclipped) = quick["clipped", None][0], quick["gpt-sgd", None][0]
    momentum = [name for name in state if name.startswith("optimizer/")]
    assert sum(np.square(state[name]).sum() for name in momentum) ** 0.5 < 4 * 0.05
    assert sum(np.square(unclipped[name]).sum() for name in momentum) ** 0.5 > 1
    assert 0 < quick["fp16", None][0][1]["guard/loss_scale.skipped"] < 4
    rows, _ = quick["steered", "pipeline"][0]
    assert rows[-1]["step"] == 3 and rows[-1]["lr"] < rows[0]["lr"]


@pytest.mark.slow
def test_shard_serves_every_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # with no run_dir, a fine-tune writes its samples here
    samples.write_files(tmp_path)
    samples.save_pretrained(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (40, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "pictures.npz", x=pixels, y=np.arange(40) % 2)
    pictures = (f"data.path={tmp_path / 'pictures.npz'}",)
    reviews = ("data=text", f"data.path={tmp_path / 'reviews.csv'}", "data.label=mood")
    story = (f"data.path={tmp_path / 'story.txt'}", "data.context=16")
    bert = (*reviews, "data.context=32", f"model.name={tmp_path / 'bert'}")
    shard, three = {"shard": (SHARD,)}, {"shard": ("parallel.shard=3",)}
    dense = ("parallel.columns=['*.intermediate.dense']", "parallel.rows=['*.0.output.dense']")
    runs = {
        "tabular": (
            (*TABLE, "data.valid=0.2", "model=tabular", "model.members=2", "model.width=8"),
            shard,
        ),
        "cnn": ((*pictures, "model=cnn", "model.channels=[4]", "model.width=8"), shard),
        "resnet": ((*pictures, "model=resnet", "model.blocks=[1]", "model.width=4"), shard),
        "text_classifier": ((*reviews, "model=text_classifier", "model.width=8"), shard),
        "gpt2": ((*story, f"model.name={tmp_path / 'gpt2'}"), shard),
        "lora": ((*story, f"model.name={tmp_path / 'gpt2'}", "model.lora={}"), shard),
        "bert": (bert, shard | {"tensor": (TENSOR, *dense)}),
        "uneven": (RESIDUAL, three),
        "layer-norm": ((*MLP, "model.norm=layer"), EACH | {"deep": ("parallel.pipeline=4",)}),
        "recomputed": ((*MLP, "recompute=true", "model.dropout=0.2"), EACH),
        "bf16": ((*GPT, "precision=bf16", "precision.keep_fp32=[LayerNorm]"), EACH),
        "row-first": (MLP, {"both": (TENSOR, "parallel.pipeline=3")}),
        "held": (GPT, {"optimizer": (*OPTIMIZER_ALONE, PIPELINE)}),
    }
    batch = ("batch_size=8", "micro_batch_size=4", *SGD)
    runs = {
        name: ((*words, *batch), layouts, 3e-2 if name == "bf16" else 5e-5)
        for name, (words, layouts) in runs.items()
    }
    found = compare(runs, run_all(runs))
    for case in cases(runs):
        try:
            assert_follows(*found[case])
        except AssertionError as error:
            raise AssertionError(case) from error
