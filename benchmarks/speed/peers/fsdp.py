"""The tuned loop under FSDP2, with a unit for each block: two workers of one thread."""

from dataclasses import replace

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.speed.peers.ddp import WORKERS, join_workers
from benchmarks.speed.peers.job import Job, Log
from benchmarks.speed.peers.loops import Scored, fused_adamw, resident_batches
from benchmarks.workloads import ADAMW, WORKLOADS, Language

WIDE = replace(WORKLOADS["T"], width=512, heads=8)
"""T with 12.7 million parameters, on the same data."""


def learning_rate(workload: Language) -> float:
    """It falls with the width. At T's rate, the wide model's loss jumps about."""
    return ADAMW["lr"] * WORKLOADS["T"].width / workload.width


def tuned(job: Job, compiled: bool = False) -> None:
    rank = join_workers(job)
    model, mesh = Scored(job), init_device_mesh(job.device, (WORKERS,))
    for block in model.model.blocks:
        if compiled:
            block.compile(dynamic=False)
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer, log = fused_adamw(model), Log(job)
    optimizer.param_groups[0]["lr"] = learning_rate(job.workload)
    for batch in resident_batches(job, rank, WORKERS):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        if rank == 0:
            log.add(loss)


def compiled(job: Job) -> None:
    tuned(job, compiled=True)


def wide(job: Job) -> None:
    tuned(replace(job, workload=WIDE))


def wide_compiled(job: Job) -> None:
    compiled(replace(job, workload=WIDE))
