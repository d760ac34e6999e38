"""A step on the meta device, which takes a GPU's branches and has no values to wait for."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.engine.precision.running import plan_of
from tests.support import DIGITS
from trainer.builder.assembly import ReplicatedAssembly
from trainer.distributed.group import Group
from trainer.process.heartbeat import Heartbeat

TABLE = f"data.path={DIGITS}", "data.label=label", "batch_size=4", "sink.compile=false"
WIDE = *TABLE, f"model.hidden={[1700] * 20}"


class Watch(TorchDispatchMode):
    """Follows the bytes on the device, and notes each operator that has a host's tensor too."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0
        self.copies, self._seen = [], weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        # It works in place, and torch has no kernel of it for this device.
        fused = operator is torch.ops.aten._fused_adamw_.tensor_lr
        result = None if fused else operator(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        if {t.is_meta for t in tensors if t.ndim} == {True, False}:
            self.copies.append(str(operator))
        for storage in {t.untyped_storage() for t in tensors if t.is_meta} - set(self._seen):
            self._seen.add(storage)
            self._count(storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


class HostCopies(TorchDispatchMode):
    """Lets a learner copy its state to the host, as uninitialized memory."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        to_host = str((kwargs or {}).get("device")) == "cpu"
        if operator is torch.ops.aten._to_copy.default and args[0].is_meta and to_host:
            return torch.empty_like(args[0], device="cpu")
        return operator(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def ties_survive_the_move(monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)


def watched_step(*words):
    """Returns the watch and the number of parameters. Reading a value would raise."""
    plan = plan_of(*words)
    with HostCopies():
        sink = ReplicatedAssembly(plan, torch.device("meta"), Heartbeat()).sink(ranks=1)
    sink.follow(Group(), plan.timeline, lambda step: 1.0)
    sink.feed.load(1)
    with Watch() as watch:
        sink._advance(range(1, 2), lambda: False)
    return watch, plan.parameters


@pytest.mark.parametrize(
    "more", [(), ("micro_batch_size=2", "optimizer.clip_norm=1"), ("sink.fast_kernels=false",)]
)
def test_a_step_of_adamw_holds_at_most_18_bytes_a_parameter(more):
    watch, parameters = watched_step(*WIDE, *more)
    assert 16 <= watch.peak / parameters <= 18


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(DIGITS.read_text()[:30000])
    return f"data.path={path}", "data.context=32", "sink.compile=false", "model.layers=1"


@pytest.mark.parametrize(
    "words",
    [
        ("model.hidden=[8]", "model.norm=batch", "model.dropout=0.1", "ema.decay=0.9"),
        ("model.hidden=[8,8]", "optimizer=muon", "fault_tolerance.spike_factor=9"),
        ("model=tabular", "model.trees=0"),
    ],
)
def test_a_step_never_waits_for_the_device_or_copies_to_it(words):
    assert watched_step(*TABLE, *words)[0].copies == []


@pytest.mark.parametrize("model", ["gpt", "decoder"])
def test_nor_does_a_language_models(model, text):
    assert watched_step(*text, f"model={model}")[0].copies == []
