"""The layouts and the models that runs are tried on."""

import shutil

from tests import support
from tests.checkpoint.stores import same
from tests.injection import Run, assert_identical, fit
from trainer.checkpoint.directory import CheckpointDirectory
from trainer.checkpoint.reader import read_checkpoint


def _layout(workers, shard=1, tensor=1, pipeline=1):
    degrees = {"workers": workers, "shard": shard, "tensor": tensor, "pipeline": pipeline}
    return tuple(f"parallel.{name}={degree}" for name, degree in degrees.items())


ALONE = _layout(1)
LAYOUTS = {
    "shard": _layout(2, shard=2),
    "replicas": _layout(4, shard=2),
    "tensor": _layout(2, tensor=2),
    "pipeline": _layout(2, pipeline=2),
    "all": _layout(8, shard=2, tensor=2, pipeline=2),
}


def shakespeare():
    return (
        "+experiment=shakespeare",
        f"data.path={support.shared('data/tinyshakespeare.txt')}",
        "data.valid=0.002",
        "model.dropout=0",
        "device=cpu",
        "threads=1",
        "sink.compile=false",
        "log_every=1",
        "checkpoint.every=null",
    )


def kill_in_turn(folder, reference, arguments, victims, **options):
    """SIGKILL a rank soon after each step, and find the same bits. Returns the recoveries."""
    with Run(folder, *arguments, leash=0, **options) as run:
        for step, rank in victims:
            run.allow(step + 1)
            run.until(lambda step=step: len(support.rows(folder / "metrics.jsonl")) >= step)
            run.strike(run.ranks()[rank])
        run.finish()
    assert run.faults() == [("kill", rank) for _, rank in victims]
    assert len(run.events("checkpoint_saved")) == 1, "there was none to read"
    assert_identical(folder, reference)
    return run.events("recovered")


def last_checkpoint(run_dir):
    checkpoint_dir = CheckpointDirectory(run_dir / "checkpoints")
    return checkpoint_dir.directory(checkpoint_dir.steps()[-1])


def stored_bytes(run_dir):
    return sum(path.stat().st_size for path in last_checkpoint(run_dir).iterdir())


def save_again(source, folder, layout):
    """Have `layout` load the last checkpoint of `source`, and store it and the result anew."""
    shutil.copytree(source, folder)
    for name in ("summary.json", "model.safetensors"):
        (folder / name).unlink()
    fit(folder, *layout, recipe=())
    (before, old), (after, new) = (read_checkpoint(last_checkpoint(r)) for r in (source, folder))
    assert old.files.keys().isdisjoint(new.files)
    assert new.sliced == (layout != ALONE)
    assert same(before, after)
    assert any(name.startswith("optimizer/") for name in after.tensors)
    result = "model.safetensors"
    assert (folder / result).read_bytes() == (source / result).read_bytes()
    return folder
