"""The sections that time a sharded model, with the default fault tolerance, beside plain FSDP2."""

import os
from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.speed.figures import Rounds, fastest, ratios
from benchmarks.speed.pacing import PACING
from benchmarks.speed.peers.fsdp import WIDE, WORKERS, learning_rate
from benchmarks.speed.race import race
from benchmarks.speed.stage import Stage
from benchmarks.workloads import WORKLOADS, Language

_WIDE_CHECK_STEP = 16
_SHORT_TURNS = 4


def shard(stage: Stage) -> list[dict] | None:
    """Two workers feel any other load on the machine, so they take many short turns."""
    short = replace(stage, rounds=_SHORT_TURNS * stage.rounds, seconds=stage.seconds / 2)
    return _against_fsdp(short, WORKLOADS["T"], "fsdp", PACING["T"].check_step)


def shard_wide(stage: Stage) -> list[dict] | None:
    return _against_fsdp(stage, WIDE, "fsdp-wide", _WIDE_CHECK_STEP)


def step_times(results: dict) -> Iterator[tuple[str, str, Rounds]]:
    """For each model and peer that was measured, `train`'s time for a step over the peer's."""
    for key, model in (("shard", "T"), ("shard-wide", f"T at a width of {WIDE.width}")):
        entries = results.get(key, [])
        ours = fastest(entries, ["train"])
        for entry in (entry for entry in entries if entry["name"] != "train"):
            peer = "FSDP2 with compiled blocks" if "compiled" in entry["name"] else "plain FSDP2"
            yield model, peer, ratios(entry["speeds"], ours)


def _against_fsdp(
    stage: Stage, workload: Language, peer: str, check_step: int
) -> list[dict] | None:
    cores = sorted(os.sched_getaffinity(0))
    if (len(cores) if stage.device == "cpu" else torch.cuda.device_count()) < WORKERS:
        return None
    cores = cores[:WORKERS]
    keys = f"parallel.shard={WORKERS}", f"optimizer.lr={learning_rate(workload)}", "precision=fp32"
    contenders = [stage.train("train", workload, cores, *keys), stage.peer(peer, workload, cores)]
    if "compiled" in stage.entrants:
        contenders.insert(0, stage.peer(f"{peer}-compiled", workload, cores))
    return race(contenders, stage.rounds, stage.seconds, check_step)
