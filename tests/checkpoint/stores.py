"""A run directory with a store, and states to put in it."""

import json
from contextlib import closing

import torch

from trainer.checkpoint.format.manifest import with_hash_line
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.store import CheckpointStore
from trainer.rundir.paths import RunDir
from trainer.schema.checkpoint import CheckpointSpec
from trainer.state import Snapshot

MODES = ["none", "thread", "process"]


def state(step, seed=None):
    """Views into one flat buffer, two of them tied, as the engine has them."""
    seed = step if seed is None else seed
    flat = torch.randn(60, generator=torch.Generator().manual_seed(seed))
    tensors = {
        "model/embed": flat[:12].view(3, 4),
        "model/head": flat[:12].view(3, 4),
        "model/bias": flat[12:15],
        "best/embed": flat[15:27].view(3, 4),
        "best/head": flat[15:27].view(3, 4),
        "best/bias": flat[27:30],
        "optimizer/exp_avg/embed": flat[30:42].view(3, 4),
        "cursor": torch.tensor(step),
    }
    return Snapshot(step, tensors, {"step": step, "seed": seed, "best_step": step - 1})


def raw(tensor):
    return (
        tensor.dtype,
        tensor.shape,
        tensor.clone().reshape(-1).view(torch.uint8).numpy().tobytes(),
    )


def same_tensors(left, right):
    return left.keys() == right.keys() and all(raw(left[n]) == raw(right[n]) for n in left)


def same(left, right):
    return (left.step, left.progress) == (right.step, right.progress) and same_tensors(
        left.tensors, right.tensors
    )


def write_key(path, digit="a"):
    path.write_text(digit * 64 + "\n")
    return str(path)


def flip_bit(path, offset=-1, bit=0):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1 << bit
    path.write_bytes(content)


def rewrite_manifest(directory, fields):
    """Write a manifest with these fields and a correct hash."""
    fields = {name: value for name, value in fields.items() if name != "sha256"}
    (directory / "manifest.json").write_bytes(with_hash_line(json.dumps(fields)[1:]))


def tree(path):
    return {str(p.relative_to(path)): p.read_bytes() for p in path.rglob("*") if p.is_file()}


class Bench:
    """Every store and saver is a new one, as after a restart."""

    def __init__(self, path, **settings):
        self.run = RunDir(path)
        self.run.path.mkdir(parents=True, exist_ok=True)
        self.spec = CheckpointSpec(**{"background": "none", **settings})
        self.log = []

    def emit(self, event, /, **fields):
        self.log.append({"event": event, **fields})

    def events(self, name):
        return [row for row in self.log if row["event"] == name]

    def store(self):
        return CheckpointStore(self.run, self.spec, self.emit)

    def saver(self, **options):
        return closing(Saver(self.store(), **options))

    def save(self, *steps, **options):
        with self.saver() as saver:
            for step in steps:
                saver.save(state(step) if isinstance(step, int) else step, **options)
        return self

    def restore(self):
        return self.store().restore()

    def steps(self):
        return self.store().steps()

    def directory(self, step):
        return self.run.checkpoints / f"step-{step}"

    def file(self, step, stem="model"):
        (path,) = self.directory(step).glob(f"{stem}.*")
        return path

    def manifest(self, step):
        return json.loads((self.directory(step) / "manifest.json").read_text())

    def names(self):
        return sorted(path.name for path in self.run.checkpoints.iterdir())
