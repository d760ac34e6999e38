"""What a worker needs for saving and recovery when the model is sharded."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trainer.builder.assembly import Assembly
from trainer.builder.plan import Plan
from trainer.checkpoint.format.regions import whole
from trainer.checkpoint.format.streaming import ReadTarget
from trainer.checkpoint.frozen import Fetch
from trainer.checkpoint.sharded import LeaderChannel, ShardGroup, find_storing_ranks
from trainer.checkpoint.store import CheckpointStore
from trainer.distributed.collectives import as_bytes, broadcast_json
from trainer.distributed.group import Group
from trainer.layout.placement import Layout
from trainer.parallel.state_layout import plain_name
from trainer.resilience import redundancy
from trainer.resilience.shard_recovery import ShardRecovery
from trainer.state import AVERAGE, MODEL, Snapshot

if TYPE_CHECKING:
    from trainer.builder.sharded_assembly import ShardedAssembly


def shard_recovery_for(assembly: "ShardedAssembly") -> ShardRecovery:
    """Collect what recovery needs from a sharded learner and its sink."""
    plan, learner, sink = assembly.plan, assembly.learner, assembly.sink(assembly.plan.ranks)
    assert plan.layout is not None
    frozen = set(learner.frozen_names)
    changing = {n: p for n, p in plan.layout.placements.items() if plain_name(n) not in frozen}
    for name in learner.embeddings.lookups.layers:
        changing.pop(AVERAGE + name, None)  # it follows from the state
    layout = Layout(plan.layout.mesh, changing)
    return ShardRecovery(
        tensor_groups=redundancy.sliced(layout, plan.spec.parallel.workers),
        shard_checksum=sink.shard_checksum,
        step_totals=lambda: sink.totals,
        finish_step=sink.finish_step,
        keep_as_best=learner.keep_as_best,
        initialize=partial(_initialize, assembly),
        tables_are_intact=learner.embeddings.are_intact,
    )


def _initialize(assembly: "ShardedAssembly", group: Group) -> None:
    """Give all ranks the run's first state. Only the first host has read any of it from files."""
    plan, learner = assembly.plan, assembly.learner
    assert plan.partition is not None
    learner.initialize(with_frozen=False)
    model = plan.spec.model
    loaded = model.init_from is not None or model.type == "huggingface"
    if plan.spec.parallel.nodes > 1 and broadcast_json(group, loaded):
        names = plan.partition.structure.first_names.keys() - set(learner.frozen_names)
        scatter(assembly, group, names, initial_values(plan))
        learner.embeddings.note_restored()
    _continue_job(assembly, group)


def _continue_job(assembly: "ShardedAssembly", group: Group) -> None:
    """Give each rank its slices of `plan.start`, if the leader has one."""
    plan, state = assembly.plan, assembly.learner.state
    outline = plan.start and (plan.start.progress, list(plan.start.tensors))
    if plan.spec.parallel.nodes > 1:
        outline = broadcast_json(group, outline)
    if not outline:
        return
    progress, names = outline
    given = plan.start.tensors if plan.start else {}
    for name in names:
        targets = [state.tensors[name]] if name in state.tensors else []
        _scatter_one(plan, group, name, partial(given.__getitem__, name), targets)
    state.take_over(Snapshot(progress["step"], {}, progress))


def initial_values(plan: Plan) -> Fetch:
    """Make the function that gives a whole tensor of step 0, as this process knows it."""
    assert plan.partition is not None
    structure = plan.partition.structure
    initial = structure.meta_model.initial
    buffers = dict(initial.model.named_buffers(remove_duplicate=False))
    return lambda n: buffers[n] if n in buffers else initial.value(structure.first_names[n])


def scatter(assembly: Assembly, group: Group, names: Iterable[str], fetch: Fetch) -> None:
    """Give each rank its slices of the model's tensors, which the leader alone fetches."""
    plan, learner = assembly.plan, assembly.learner
    assert plan.partition is not None
    for name in sorted({plan.partition.structure.first_names[name] for name in names}):
        if (like := plan.whole_state.get(MODEL + name)) is None or not like.numel():
            continue
        copies = (learner.current, learner.best, learner.average)
        targets = [each[name] for each in copies if name in each]
        _scatter_one(plan, group, MODEL + name, partial(fetch, name), targets)


def _scatter_one(
    plan: Plan, group: Group, name: str, fetch: Callable[[], Tensor], targets: list[Tensor]
) -> None:
    """Copy this rank's slice of one of the state's tensors into each of `targets`."""
    assert plan.layout is not None
    values = torch.empty_like(plan.whole_state[name], device="cpu")
    if group.is_leader:
        values.copy_(fetch())
    group.broadcast(as_bytes(values), 0)
    if (region := plan.layout.placements[name].region(plan.layout.mesh, group.rank)) is not None:
        for target in targets:
            ReadTarget(region, target).take(whole(values.shape), values)


def form_shard_group(
    plan: Plan, group: Group, store: CheckpointStore, channel: LeaderChannel
) -> ShardGroup:
    """Find, as a collective, the ranks that will store the checkpoints."""
    assert plan.layout is not None
    if plan.spec.parallel.nodes == 1:
        return ShardGroup(group, plan.layout, channel, range(group.size))
    return ShardGroup(
        group, plan.layout, channel, find_storing_ranks(group, plan.layout, store.run, store.key)
    )
