"""`micro_batch_size=auto`: the largest forward pass that fits the device, by shapes alone."""

import bisect

from trainer.builder.layout_report import LayoutReport
from trainer.builder.plan import Plan
from trainer.data.memory import total_memory
from trainer.parallel.footprint import ON_HOST
from trainer.runtime.gpus import visible_gpus

_USABLE = {"cuda": 0.85, "cpu": 0.5}
"""The rest is for the data, the allocator's gaps, and libraries or other programs."""
_HELD_PER_ACTIVATION = 3
"""An estimate counts the layers' outputs. Operators between them, and gradients, hold more."""


def fitting_micro_batch(plan: Plan) -> int:
    """Choose the fewest passes that fit a worker's memory, and make them equally large.

    If not even one example fits, it is 1: the estimate may be wrong, and a failure says so.
    """
    spec, batch_size = plan.spec, plan.timeline.batch_size
    room, apart = _room(plan), ON_HOST if spec.device == "cuda" else ()

    def needed(micro: int) -> float:
        tried = plan.under(spec.updated({"micro_batch_size": micro}))
        return max(
            sum(size for use, size in rank.train.items() if use not in apart)
            + (_HELD_PER_ACTIVATION - 1) * rank.train["activations"]
            for rank in LayoutReport.of(tried).memory
        )

    # Without a size, it is what the ranks, or a pipeline's stages, would take by default.
    share = batch_size if spec.parallel.reproducible else plan.division(plan.ranks).micro
    if needed(share) <= room:
        return share
    largest = max(1, bisect.bisect(range(1, share), room, key=needed))
    return -(-share // -(-share // largest))


def _room(plan: Plan) -> float:
    """The bytes that a worker may fill. They are of the machine, and not of what is free now."""
    spec = plan.spec
    if spec.device == "cuda":
        return _USABLE["cuda"] * min(gpu.memory for gpu in visible_gpus())
    return _USABLE["cpu"] * total_memory() / spec.parallel.workers
