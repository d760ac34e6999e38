"""Frozen tensors are stored once and are in no snapshot, yet no fault leaves them wrong."""

import json
import os
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import launcher, support
from tests.checkpoint.stores import flip_bit, rewrite_manifest, write_key
from tests.injection import RECIPE, assert_identical, fit, inject
from tests.launcher import precede
from tests.supervisor import recipe
from tests.supervisor.machines import Machines
from trainer.checkpoint.reader import read_checkpoint

FROZEN = ("model.hidden=[256,4]", "model.freeze=[fc1.*]", "checkpoint.every=4", "ema.decay=0.5")
FROZEN_BYTES = 4 * (64 * 256 + 256)
WHOLE, HALF = "steps=12", "steps=6"
TWO, SHARDED = ("parallel.workers=2",), ("parallel.workers=2", "parallel.shard=2")

MODELS = """
import torch
from torch import nn

class Student(nn.Module):
    def __init__(self, drifts=False):
        super().__init__()
        self.teacher = nn.Linear(64, 9).bfloat16().requires_grad_(False)
        self.head, self.drifts = nn.Linear(9, 10), drifts

    def forward(self, inputs):
        if self.drifts and self.training and not inputs.is_meta:
            self.teacher.bias.data.mul_(0.5)
        return self.head(self.teacher(inputs.bfloat16()).float())
"""


def frozen_files(folder):
    return sorted((folder / "checkpoints/frozen").glob("*.safetensors*"))


def seeded_start(tmp_path):
    """The argument for first weights that no seed gives, and the file that has them."""
    generator, path = torch.Generator().manual_seed(1), tmp_path / "start.safetensors"
    save_file({"fc1.weight": torch.randn(256, 64, generator=generator) / 8}, path)
    return f"model.init_from={{path:{path},strict:false}}", path


def flip_in_memory(function, step, marker, rank=0):
    """Flip a bit of one rank's frozen weight, once, on its way into `function` from `step` on."""
    workers = []

    def flip(*_, **__):
        worker = workers[-1]
        due = worker._group.rank == rank and worker._state.progress.step >= step
        if due and not marker.exists():
            marker.touch()
            worker._assembly.learner.frozen["fc1.weight"].view(torch.int32)[3, 3] ^= 1 << 20

    precede("trainer.worker.worker:Worker._follow", lambda worker, _: workers.append(worker))
    precede(function, flip)


def harm_the_files(folder):
    """Remove them before the save of step 4, and flip a bit before that of step 12."""

    def harm(checkpointer, state, *_):
        if checkpointer._group.is_leader and state.progress.step == 4:
            shutil.rmtree(folder / "checkpoints/frozen")
        if checkpointer._group.is_leader and state.progress.step == 12:
            (file,) = frozen_files(folder)
            before = file.stat()
            flip_bit(file)
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    precede("trainer.resilience.checkpointer:Checkpointer.save", harm)


def test_they_are_written_once_and_each_checkpoint_is_whole(undisturbed, tmp_path):
    run = undisturbed(*FROZEN, WHOLE)
    (once,), (file,) = support.events(run, "frozen_saved"), frozen_files(run)
    assert FROZEN_BYTES < once["bytes_written"] < FROZEN_BYTES + 1000
    saves = support.events(run, "checkpoint_saved")
    assert len(saves) == 3 and all(row["bytes_written"] < FROZEN_BYTES / 2 for row in saves)
    assert file.stat().st_nlink == 4

    alone = shutil.copytree(run / "checkpoints/step-12", tmp_path / "alone")
    snapshot, manifest = read_checkpoint(alone)
    assert manifest.version == 2
    result = load_file(run / "model.safetensors")
    for prefix in ("model/", "best/", "average/"):
        assert snapshot.under(prefix).keys() == result.keys()
        assert torch.equal(snapshot.under(prefix)["fc1.weight"], result["fc1.weight"])


def test_every_reader_finds_them_where_the_file_system_has_no_links(undisturbed, tmp_path):
    run = shutil.copytree(undisturbed(*FROZEN, WHOLE), tmp_path / "run")
    for link in run.glob("checkpoints/step-*/frozen-*"):
        link.unlink()
    assert "fc1.weight" in launcher.train("mode=inspect", "input=run", cwd=tmp_path).stdout
    launcher.train("mode=export", "run_dir=run", "weights=8", "output=8.safetensors", cwd=tmp_path)
    next_run = fit(
        tmp_path / "next", *FROZEN, "steps=1", "seed=1", f"model.init_from={run}/checkpoints/step-8"
    )
    expected = load_file(run / "model.safetensors")["fc1.weight"]
    for path in (tmp_path / "8.safetensors", next_run.dir / "model.safetensors"):
        assert torch.equal(load_file(path)["fc1.weight"], expected)
    flip_bit(*frozen_files(run))
    assert "frozen-0" in launcher.train("mode=inspect", "input=run", cwd=tmp_path, status=1).stdout


@pytest.mark.parametrize("layout", [(), TWO, SHARDED], ids=["alone", "replicas", "sharded"])
def test_kills_and_a_resume_need_no_source_and_change_no_bit(tmp_path, layout):
    start, source = seeded_start(tmp_path)
    words = (*FROZEN, *layout, start, WHOLE)
    reference = fit(tmp_path / "reference", *words).dir
    kills = inject(("kill", 3, 0), ("kill", 7, bool(layout) * 1))
    fit(tmp_path / "run", *words, kills, "steps=10")
    source.unlink()
    fit(tmp_path / "run", WHOLE, "fault_tolerance.inject=[]", recipe=())
    result = "model.safetensors"
    assert (tmp_path / "run" / result).read_bytes() == (reference / result).read_bytes()
    assert len(support.events(tmp_path / "run", "fault")) == 2
    assert len(frozen_files(tmp_path / "run")) == 1


@pytest.mark.parametrize("layout", [(), SHARDED], ids=["alone", "sharded"])
def test_a_damaged_file_is_restored_from_the_source_or_ends_the_run(tmp_path, folder, layout):
    start, source = seeded_start(tmp_path)
    key = f"checkpoint.key_file={write_key(tmp_path / 'key')}"
    fit(folder, *FROZEN, start, key, HALF)
    (file,) = frozen_files(folder)
    good = file.read_bytes()
    assert load_file(source)["fc1.weight"].numpy().tobytes()[:64] not in good
    flip_bit(file)

    hidden = source.rename(tmp_path / "hidden")
    failed = fit(folder, WHOLE, *layout, recipe=(), status=1)
    assert file.name in failed.output and not list(folder.glob("checkpoints/damaged-*"))
    hidden.rename(source)
    (repair,) = fit(folder, WHOLE, *layout, recipe=()).events("frozen_repaired")
    assert repair["origin"] == "the model's first weights"
    assert {path.read_bytes() for path in folder.glob("checkpoints/*/frozen-*")} == {good}


def test_the_mirror_has_them_once_and_each_side_repairs_the_other(undisturbed, tmp_path, folder):
    mirror = tmp_path / "mirror"
    words = (*FROZEN, f"checkpoint.mirror={mirror}")
    fit(folder, *words, "steps=4")
    (mirrored,) = mirror.rglob("frozen-*")
    good, inode = mirrored.read_bytes(), mirrored.stat().st_ino

    flip_bit(*frozen_files(folder))
    (repair,) = fit(folder, *words, "steps=8").events("frozen_repaired")
    assert repair["origin"] == "the mirror"
    assert [path.stat().st_ino for path in mirror.rglob("frozen-*")] == [inode]

    shutil.rmtree(folder)
    flip_bit(mirrored)
    fit(folder, *words, WHOLE)
    assert mirrored.read_bytes() == good
    result = "model.safetensors"
    assert (folder / result).read_bytes() == (undisturbed(*FROZEN, WHOLE) / result).read_bytes()


@pytest.mark.parametrize("layout", [(), SHARDED], ids=["alone", "sharded"])
def test_a_file_that_is_lost_or_rots_in_a_run_is_restored_from_memory(folder, layout):
    run = fit(folder, *FROZEN, *layout, WHOLE, prepare=partial(harm_the_files, folder))
    assert [row["origin"] for row in run.events("frozen_repaired")] == ["memory"] * 2
    launcher.train("mode=inspect", f"input={folder}", cwd=folder.parent)


def test_a_key_that_is_added_later_leaves_no_plain_copy(tmp_path, folder):
    mirror = tmp_path / "mirror"
    fit(folder, *FROZEN, HALF, f"checkpoint.mirror={mirror}")
    for place in (folder, mirror):
        final = place / "checkpoints/step-6"  # which would stay for good
        rewrite_manifest(
            final, json.loads((final / "manifest.json").read_text()) | {"pinned": False}
        )
    key = f"checkpoint.key_file={write_key(tmp_path / 'key')}"
    fit(folder, WHOLE, key, "checkpoint.keep=1", recipe=())
    for place in (folder, mirror):
        assert [path.suffix for path in frozen_files(place)] == [".enc"]


@pytest.mark.parametrize(
    ("layout", "step"), [((), 1), (TWO, 9), (SHARDED, 9)], ids=["unsaved", "replicas", "sharded"]
)
def test_a_bit_that_flips_in_training_is_undone_and_reported(
    undisturbed, tmp_path, folder, layout, step
):
    flip = partial(flip_in_memory, "trainer.engine.sink:Sink.run", step - 1, tmp_path / "flipped")
    run = fit(folder, *FROZEN, *layout, WHOLE, prepare=flip)
    assert [row["tensors"] for row in run.events("frozen_corrupted")] == [["fc1.weight"]]
    (reason,) = support.summary(folder)["inexact_reasons"]
    assert reason.endswith("between steps 8 and 12" if layout else "between steps 0 and 1")
    results = (load_file(at / "model.safetensors") for at in (folder, undisturbed(*FROZEN, WHOLE)))
    assert torch.equal(*(result["fc1.weight"] for result in results))


@pytest.mark.parametrize("layout", [(), SHARDED], ids=["alone", "sharded"])
def test_a_bit_that_flips_after_the_last_save_is_not_in_the_result(
    undisturbed, tmp_path, folder, layout
):
    flip = partial(flip_in_memory, "trainer.worker.worker:deliver", 12, tmp_path / "flipped")
    assert fit(folder, *FROZEN, *layout, WHOLE, prepare=flip).events("frozen_corrupted")
    assert_identical(folder, undisturbed(*FROZEN, *layout, WHOLE))


def test_a_reported_memory_error_in_them_changes_no_bit(undisturbed, tmp_path, folder):
    flip = partial(
        flip_in_memory, "trainer.resilience.inject:Injector._strike", 5, tmp_path / "flipped", 1
    )
    run = fit(folder, *FROZEN, *TWO, WHOLE, inject(("memory", 6, 1)), prepare=flip)
    assert run.events("frozen_corrupted")
    assert_identical(folder, undisturbed(*FROZEN, *TWO, WHOLE))


@pytest.fixture
def student(tmp_path, monkeypatch):
    """The arguments for a user's model with a frozen bfloat16 teacher."""
    (tmp_path / "students.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    common = (word for word in RECIPE if not word.startswith("model."))
    return (*common, "model._target_=students.Student", WHOLE, "run_dir=run")


@pytest.mark.parametrize("layout", [(), SHARDED], ids=["alone", "sharded"])
def test_a_users_frozen_parameters_keep_their_type(student, tmp_path, layout):
    launcher.train(*student, *layout, cwd=tmp_path)
    stored = load_file(*frozen_files(tmp_path / "run"))
    assert {name: tensor.dtype for name, tensor in stored.items()} == {
        "teacher.weight": torch.bfloat16,
        "teacher.bias": torch.bfloat16,
    }
    result = load_file(tmp_path / "run/model.safetensors")
    torch.testing.assert_close({name: result[name] for name in stored}, stored, rtol=0, atol=0)


def test_a_model_that_changes_a_frozen_parameter_is_told_to_use_a_buffer(student, tmp_path):
    failed = launcher.train(*student, "model.drifts=true", cwd=tmp_path, status=1)
    assert "parameter teacher.bias" in failed.stderr and "make it a buffer" in failed.stderr


def test_a_pipeline_stage_may_hold_nothing_else(undisturbed, folder):
    words = (
        "model.hidden=[256]",
        *FROZEN[1:],
        "parallel.pipeline=2",
        "checkpoint.background=process",
    )
    fit(folder, *words, WHOLE, inject(("kill", 7, 0)))
    assert_identical(folder, undisturbed(*words, WHOLE))
    assert read_checkpoint(folder / "checkpoints/step-8")[0].under("best/").keys() >= {"fc1.weight"}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [(), ("parallel.shard=2",)], ids=["replicas", "sharded"])
def test_a_further_host_gets_them_without_the_source(tmp_path, layout):
    words = (*FROZEN[:2], *layout, "steps=150", "checkpoint.every=25")
    start, _ = seeded_start(tmp_path)
    alone = (*recipe.RECIPE, *words, start, "parallel.workers=2", "run_dir=alone")
    launcher.train(*alone, cwd=tmp_path)
    with Machines(tmp_path) as machines:
        first, second = machines.train(0, *words, start), machines.train(1, *words)
        machines.wait_for_event("checkpoint_saved")
        second.kill()
        machines.train(1, *words).ends_with(0)
        first.ends_with(0)
    results = (load_file(at / "model.safetensors") for at in (machines.run, tmp_path / "alone"))
    torch.testing.assert_close(*results, rtol=0, atol=0)
