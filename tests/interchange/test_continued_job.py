"""`model.init_from.continue_job`, against the saves of jobs that real MindSpore trained."""

import json
import shlex
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests import support
from tests.interchange import rank_folders
from tests.interchange.mindspore_jobs.generate import HERE, generate
from tests.launcher import train
from trainer.checkpoint.inputs import KeyFile
from trainer.interchange.sources import open_source
from trainer.signature import Advice

DENSE = "model.layers=[{name:fc1,width:6},tanh,{name:fc2}]"
ADAM = ("optimizer=adam", "optimizer.bias_correction=rate", "optimizer.lr=0.01")
MOMENTUM = ("optimizer=sgd", "optimizer.lr=0.05", "optimizer.momentum=0.9")
JOBS = {
    "adam": (
        "model.layers=[{type:embedding,name:words,vocabulary:12,width:4},flatten,"
        "{name:fc1,width:6,bias:false},{type:batch_norm,name:norm,momentum:0.2},relu,{name:fc2}]",
        *ADAM,
        *("optimizer.betas=[0.8,0.99]", "optimizer.eps=1e-4", "optimizer.weight_decay=0.01"),
        "optimizer.groups=[{match:norm.*,weight_decay:0}]",
    ),
    "adam_weight_decay": (
        DENSE,
        *("optimizer.bias_correction=none", "optimizer.eps=1e-6", "optimizer.weight_decay=0.1"),
        *("optimizer.lr=0.003", "schedule=cosine"),
    ),
    "momentum": (
        "model.layers=[{type:reshape,shape:[1,4,4]},{type:conv,name:conv,channels:2,bias:false},"
        "{type:batch_norm,name:norm},relu,flatten,{name:fc}]",
        *MOMENTUM,
    ),
    "sgd": (
        DENSE,
        *MOMENTUM,
        "optimizer.momentum=0.8",
        "optimizer.nesterov=true",
        "optimizer.groups=[{match:fc1.*,lr:0.02}]",
    ),
    # One of its first 20 batches overflowed. It computed in float32, as MindSpore does on a CPU.
    "loss_scale": (
        DENSE,
        *ADAM,
        *("precision=fp16", "precision.keep_fp32=[Linear]", "precision.scale_window=5", "steps=39"),
    ),
    "centralized": (DENSE, *MOMENTUM, "optimizer.weight_decay=0.05", "optimizer.centralize=true"),
}
THEIRS = {
    "words.weight": "words.embedding_table",
    "norm.weight": "norm.gamma",
    "norm.bias": "norm.beta",
    "norm.running_mean": "norm.moving_mean",
    "norm.running_var": "norm.moving_variance",
}


def words(job, *changes, folder=HERE):
    """The command that continues a job. A change takes the place of its key, or with ~ drops it."""
    all_words = [
        f"data.path={folder}/{'ids' if job == 'adam' else 'numbers'}.npz",
        *("data.normalize=false", "data.valid=0", "batch_size=8", "steps=40", "log_every=1"),
        *("model=sequential", "device=cpu", "threads=1", "sink.compile=false"),
        f"model.init_from.path={folder}/{job}-1_20.ckpt",
        "model.init_from.continue_job=true",
        *JOBS[job],
        *changes,
    ]
    by_key = {word.partition("=")[0].lstrip("~"): word for word in all_words}
    return [word for word in by_key.values() if word[0] != "~"]


def saved(job, step, folder=HERE):
    tensors = open_source(folder / f"{job}-1_{step}.ckpt", KeyFile(None)).tensors
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def distance(run, theirs):
    ours = load_file(run / "model.safetensors")
    ours.pop("norm.num_batches_tracked", None)
    return max(np.abs(tensor - theirs[THEIRS.get(n, n)]).max() for n, tensor in ours.items())


def assert_ends_as_in_mindspore(job, folder, cwd):
    train(*words(job, "run_dir=run", folder=folder), cwd=cwd)
    run, theirs = cwd / "run", saved(job, 40, folder)
    assert distance(run, theirs) < 1e-5
    assert distance(run, saved(job, 20, folder)) > 1e-2
    (step,) = theirs["global_step"]
    assert [at for at, _ in support.logged(run)] == list(range(step - 19, step + 1))
    assert support.summary(run)["exact"]
    if job == "loss_scale":
        scales = [scale for _, scale in support.logged(run, "loss_scale")]
        assert scales[-1] == theirs["scale_sense"]
        # The overflow was batch 7, so the scale grows after batches 22, 27 and so on.
        assert scales[0] == saved(job, 20, folder)["scale_sense"] == scales[1] / 2


@pytest.mark.parametrize("job", JOBS)
def test_20_steps_there_and_20_here_end_as_40_there(job, tmp_path):
    assert_ends_as_in_mindspore(job, HERE, tmp_path)


def test_so_do_the_jobs_of_an_installed_mindspore(mindspore_python, tmp_path):
    generate(tmp_path, mindspore_python)
    for job in JOBS:
        (tmp_path / job).mkdir()
        assert_ends_as_in_mindspore(job, tmp_path, tmp_path / job)


def test_a_folder_of_ranks_continues_under_a_layout_and_resumes_with_the_same_bits(tmp_path):
    wholes = saved("loss_scale", 20)
    wholes |= {"accu_grads.fc1.weight": np.zeros((6, 16), "f"), "batch_num": np.array(12)}
    cuts = {name: rank_folders.Cut([2], [0, -1]) for name in wholes if name.endswith("fc1.weight")}
    ranks = rank_folders.deal(wholes, cuts)
    for rank, tensors in enumerate(ranks):  # as a save on failure leaves them, in mid-step
        tensors |= {"cur_rank": np.array(rank), "accu_grads.fc2.bias": np.full(3, rank, "f")}
    rank_folders.save(tmp_path / "ranks", ranks)
    (tmp_path / "strategy.ckpt").write_bytes(rank_folders.strategy_bytes(cuts))
    source = "model.init_from.path=ranks", "model.init_from.strategy=strategy.ckpt"
    command = words("loss_scale", *source, "parallel.workers=2", "parallel.shard=2")
    train(*command, "run_dir=whole", cwd=tmp_path)
    assert distance(tmp_path / "whole", saved("loss_scale", 40)) < 1e-5

    # The kill comes before any save, so the workers go back to the job's state.
    kill = "fault_tolerance.inject=[{kind:kill,step:23,rank:1}]"
    train(*command, "run_dir=cut", "steps=30", kill, cwd=tmp_path)
    shutil.rmtree(tmp_path / "ranks")
    train("run_dir=cut", "steps=39", cwd=tmp_path)
    assert support.events(tmp_path / "cut", "recovered")
    assert support.weights(tmp_path / "cut") == support.weights(tmp_path / "whole")
    assert support.summary(tmp_path / "cut")["exact"]


def test_replicas_continue_and_centralize_and_resume_with_the_same_bits(tmp_path):
    (tmp_path / "hooks.py").write_text("def begin(moment):\n    print('begins at', moment.step)\n")
    command = words("centralized", "parallel.workers=2")
    hook = "callbacks.hooks.on_train_begin=hooks.begin"
    assert "begins at 21" in train(*command, hook, "run_dir=whole", cwd=tmp_path).stdout
    assert distance(tmp_path / "whole", saved("centralized", 40)) < 1e-5
    kill = "fault_tolerance.inject=[{kind:kill,step:23,rank:0}]"
    train(*command, "run_dir=cut", "steps=30", kill, cwd=tmp_path)
    train("run_dir=cut", "steps=40", cwd=tmp_path)
    assert support.weights(tmp_path / "cut") == support.weights(tmp_path / "whole")
    assert support.summary(tmp_path / "cut")["exact"]


def test_a_plain_warm_start_takes_the_weights_and_says_what_it_leaves(tmp_path):
    command = words("adam", "~model.init_from.continue_job", "steps=2", "run_dir=run")
    printed = train(*command, cwd=tmp_path).stdout
    assert "state of MindSpore's Adam" in printed and "continue_job=true" in printed
    assert [step for step, _ in support.logged(tmp_path / "run")] == [1, 2]
    (event,) = support.events(tmp_path / "run", "warm_started")
    assert {"moment1.norm.gamma", "step_num"} <= set(event["skipped"])
    assert "norm.running_var" in event["loaded"]


@pytest.mark.parametrize(
    ("job", "changes", "advice"),
    [
        (
            "adam",
            ["optimizer=adamw"],
            "Set optimizer=adam optimizer.bias_correction=rate optimizer.betas=[0.8,0.99] "
            "optimizer.lr=0.01.",
        ),
        ("adam", ["~optimizer.bias_correction"], "set optimizer.bias_correction=rate"),
        ("adam", ["~optimizer.betas"], "Set optimizer.betas=[0.8,0.99]"),
        ("adam", ["~optimizer.groups"], "{match:norm.weight,weight_decay:0}"),
        ("sgd", ["~data.normalize"], "with data.normalize=false, or set it to true"),
        ("adam", ["steps=20"], "already at step 20, in epoch 2"),
        ("adam_weight_decay", ["~optimizer.eps"], "optimizer.eps=1e-06 if it set none"),
        ("adam_weight_decay", ["~optimizer.weight_decay"], "optimizer.weight_decay=0.0 if it"),
        ("adam_weight_decay", ["schedule=linear"], "At step 22 the job's learning rate is 0.00138"),
        ("momentum", ["optimizer.momentum=0.5"], "Set optimizer.momentum=0.9."),
        ("sgd", ["~optimizer.groups"], "rate is 0.02 and 0.05, and this run's 0.05."),
        ("sgd", ["model.init_from.exclude=[accum.fc2.*]"], "no optimizer's state for"),
        ("sgd", ["data.fold=all", "~data.valid"], "A job is one model"),
        (
            "loss_scale",
            ["precision.loss_scale=8", "~precision.scale_window"],
            "Set precision.loss_scale=dynamic",
        ),
        ("centralized", ["parallel.workers=2", "parallel.shard=2"], "It needs whole rows"),
    ],
)
def test_another_optimizer_is_refused_with_what_to_set(command, job, changes, advice):
    assert advice in " ".join(command(*words(job, "mode=check", *changes), status=2).split())


def test_a_models_own_defaults_do_not_pass_for_the_jobs(command, monkeypatch):
    advice = Advice({"optimizer": {"type": "sgd", "clip_norm": 1.0}, "schedule": {"type": "wsd"}})
    monkeypatch.setattr("trainer.builder.autos.advise", lambda *_: advice)
    printed = " ".join(command(*words("momentum", "mode=check"), status=2).split())
    assert "optimizer.clip_norm=null if it" in printed and "schedule=constant if it" in printed
    command(*words("momentum", "mode=check", "optimizer.clip_norm=null", "schedule=wsd"))


def test_the_manuals_command_continues_the_recorded_digits_job(tmp_path):
    page = (support.ROOT / "docs/from-mindspore.md").read_text().partition("## Continuing a job")[2]
    _, *asked = shlex.split(page.split("```")[1].removeprefix("sh").replace("\\\n", ""))
    shutil.copy(support.shared("mindspore/checkpoints/digits_train.ckpt"), tmp_path)
    rows = np.loadtxt(support.DIGITS, "f", delimiter=",", skiprows=1)
    np.savez(tmp_path / "digits.npz", x=rows[:, :-1] / 16, y=rows[:, -1].astype(int))
    printed = train(*asked, "threads=1", "sink.compile=false", "run_dir=run", cwd=tmp_path).stdout
    assert "Continuing MindSpore's Momentum after step 460, in epoch 21" in printed
    assert support.summary(tmp_path / "run")["metrics"]["valid/accuracy"] > 0.97


def _without(*starts):
    return lambda tensors: {n: t for n, t in tensors.items() if not n.startswith(starts)}


def _with(**entries):
    return lambda tensors: tensors | {name: np.asarray(each) for name, each in entries.items()}


@pytest.mark.parametrize(
    ("edit", "status", "said"),
    [
        (_without("moment"), 2, "holds no optimizer's state"),
        (_without("beta2_power"), 2, "the state of AdaMax"),
        (_with(**{"vhat.fc2.bias": np.zeros(3, "f")}), 2, "Adam with use_amsgrad"),
        (_with(**{"moment1.fc2.bias": np.zeros(1, "f")}), 2, "another shape than the weight"),
        (_with(**{"moment2.fc2.bias": np.full(3, np.nan, "f")}), 2, "is not finite"),
        (_with(global_step=[1, 2]), 2, "should be one number"),
        (_without("global_step", "step_num"), 2, "no global_step or step_num"),
        (_without("current_iterator", "last_overflow"), 2, "Set precision.loss_scale=4096"),
        (_with(beta2_power=np.float32(0)), 2, "optimizer.betas=[0.9,BETA2]"),
        # As OnRequestExit saves.
        (
            _with(global_step=19, batch_num=11, loss_scale=1.0, graceful_exit=True),
            0,
            "had 11 steps",
        ),
    ],
)
def test_what_else_a_checkpoint_may_hold(command, tmp_path, edit, status, said):
    (tmp_path / "edited.ckpt").write_bytes(rank_folders.ckpt(edit(saved("loss_scale", 20))))
    asked = words("loss_scale", "mode=check", "model.init_from.path=edited.ckpt")
    assert said in " ".join(command(*asked, status=status).split())


def test_an_excluded_entry_may_change_on_purpose(command):
    changes = "optimizer.lr=0.3", "optimizer.momentum=0.5"
    excluded = f"model.init_from.exclude={json.dumps(['learning_rate*', 'momentum'])}"
    printed = command(*words("momentum", "mode=check", *changes, excluded))
    assert "Continuing MindSpore's Momentum after step 20, in epoch 2" in printed
