"""The tuned loop under DistributedDataParallel: two workers of one thread, over loopback."""

import os

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from benchmarks.speed.peers.job import Job, Log
from benchmarks.speed.peers.loops import Scored, compile_for, optimize, resident_batches

WORKERS = 2


def join_workers(job: Job) -> int:
    """Fork the second worker, connect both over loopback, and return this one's rank."""
    rank = int(os.fork() == 0)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    # As `train` does. Otherwise Gloo's threads stall each other for milliseconds.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if job.device == "cuda":
        torch.cuda.set_device(rank)
    store = distributed.FileStore(str(job.folder / "store"), WORKERS)
    backend = "gloo" if job.device == "cpu" else "nccl"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=WORKERS)
    return rank


def tuned(job: Job, compiled: bool = False) -> None:
    rank = join_workers(job)
    model = DistributedDataParallel(Scored(job), gradient_as_bucket_view=True, static_graph=True)
    score = compile_for(job, model) if compiled else model
    note = Log(job).add if rank == 0 else lambda loss: None
    optimize(model, score, resident_batches(job, rank, WORKERS), note)


def compiled(job: Job) -> None:
    tuned(job, compiled=True)
