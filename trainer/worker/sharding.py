"""What a worker needs for saving and recovery when the model is split."""

from functools import partial
from typing import TYPE_CHECKING

import torch

from trainer.builder.plan import Plan
from trainer.checkpoint.format.regions import whole
from trainer.checkpoint.format.streaming import ReadTarget
from trainer.checkpoint.sharded import Mail, Team, find_able
from trainer.checkpoint.store import CheckpointStore
from trainer.distributed.collectives import announce, raw
from trainer.distributed.group import Group
from trainer.resilience import redundancy
from trainer.resilience.shard_recovery import ShardRecovery
from trainer.state import MODEL

if TYPE_CHECKING:
    from trainer.builder.sharded_assembly import ShardedAssembly


def slices_of(assembly: "ShardedAssembly") -> ShardRecovery:
    plan, learner, sink = assembly.plan, assembly.learner, assembly.sink(assembly.plan.ranks)
    assert plan.layout is not None
    return ShardRecovery(
        tensor_groups=redundancy.sliced(plan.layout, plan.spec.parallel.workers),
        shard_checksum=sink.shard_checksum,
        step_totals=lambda: sink.totals,
        finish_step=sink.finish_step,
        keep_as_best=learner.keep_as_best,
        initialize=partial(_initialize, assembly),
    )


def _initialize(assembly: "ShardedAssembly", group: Group) -> None:
    """A collective. Weights that come from a file have been read on the first host alone."""
    plan, learner = assembly.plan, assembly.learner
    assert plan.partition is not None and plan.layout is not None
    learner.initialize()
    model = plan.spec.model
    loaded = model.init_from is not None or model.type == "huggingface"
    if plan.spec.parallel.nodes == 1 or not announce(group, loaded):
        return
    structure = plan.partition.structure
    initial = structure.meta_model.initial
    buffers = dict(initial.model.named_buffers())
    for name in dict.fromkeys(structure.first_names.values()):
        if (like := plan.whole_state.get(MODEL + name)) is None or not like.numel():
            continue
        values = torch.empty_like(like, device="cpu")
        if group.leads:
            values.copy_(buffers[name] if name in buffers else initial.value(name))
        group.broadcast(raw(values), 0)
        region = plan.layout.placements[MODEL + name].region(plan.layout.mesh, group.rank)
        for copies in (learner.current, learner.best, learner.average):
            if region is not None and name in copies:
                ReadTarget(region, copies[name]).take(whole(values.shape), values)


def form_team(plan: Plan, group: Group, store: CheckpointStore, mail: Mail) -> Team:
    """A collective."""
    assert plan.layout is not None
    if plan.spec.parallel.nodes == 1:
        return Team(group, plan.layout, mail, range(group.size))
    return Team(group, plan.layout, mail, find_able(group, plan.layout, store.run, store.key))
