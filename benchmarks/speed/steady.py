"""The sections that measure steps per second, with start-up and compiling left out."""

import os

import torch

from benchmarks.speed.pacing import PACING
from benchmarks.speed.peers import ddp, products
from benchmarks.speed.race import race
from benchmarks.speed.stage import Stage
from benchmarks.workloads import DECODER, WORKLOADS, Workload

PEERS = ("compiled", "keras", "lightning", "tuned", "plain")
"""The slowest to start come first, so that no core waits long for the last."""
_SHORT_TURNS = 8


def against_peers(stage: Stage, workload: Workload) -> list[dict]:
    lineup = []
    for label, cores in stage.cores.items():
        lineup.append((label, stage.train("train", workload, cores, "precision=fp32")))
        if "eager" in stage.entrants:
            keys = "precision=fp32", "sink.compile=false"
            lineup.append((label, stage.train("eager", workload, cores, *keys)))
        if label == "one" and "bf16" in stage.entrants and _has_bf16(stage.device):
            lineup.append((label, stage.train("bf16", workload, cores, "precision=bf16")))
    for name in (name for name in PEERS if name in stage.entrants):
        lineup += [(label, stage.peer(name, workload, c)) for label, c in stage.cores.items()]
    labels, contenders = zip(*lineup, strict=True)
    entries = race(contenders, stage.rounds, stage.seconds, PACING[workload.name].check_step)
    return [entry | {"cores": label} for entry, label in zip(entries, labels, strict=True)]


def decoder(stage: Stage) -> list[dict] | None:
    """With `train`'s defaults on a GPU. The speeds are in tokens a second."""
    if stage.device != "cuda":
        return None
    cores = sorted(os.sched_getaffinity(0))
    contenders = [stage.peer("compiled-bf16", DECODER, cores), stage.train("train", DECODER, cores)]
    entries = race(contenders, stage.rounds, 3 * stage.seconds, PACING[DECODER.name].check_step)
    tokens = DECODER.batch_size * DECODER.context
    return [entry | {"speeds": [n * tokens for n in entry["speeds"]]} for entry in entries]


def limit(stage: Stage) -> list[dict]:
    """The speeds are in GFLOP/s."""
    libraries = ["blas", "onednn"] if stage.device == "cpu" else ["blas"]
    lineup = [(label, library) for label in stage.cores for library in libraries]
    contenders = [stage.peer(name, WORKLOADS["S"], stage.cores[label]) for label, name in lineup]
    entries = race(contenders, stage.rounds, stage.seconds / 2, check_step=None)
    return [
        entry | {"cores": label, "speeds": [n * products.FLOPS / 1e9 for n in entry["speeds"]]}
        for entry, (label, _) in zip(entries, lineup, strict=True)
    ]


def two_workers(stage: Stage) -> list[dict] | None:
    workload, cores = WORKLOADS["M"], sorted(os.sched_getaffinity(0))
    if (len(cores) if stage.device == "cpu" else torch.cuda.device_count()) < ddp.WORKERS:
        return None
    cores = cores[: ddp.WORKERS]
    contenders = [
        stage.peer("ddp-compiled", workload, cores),
        stage.train("train", workload, cores, f"parallel.workers={ddp.WORKERS}"),
        stage.peer("ddp", workload, cores),
    ]
    return race(contenders, stage.rounds, stage.seconds, PACING["M"].check_step)


def default_callbacks(stage: Stage) -> list[dict]:
    """On one core, which the progress bar must share. A small cost takes many turns to see."""
    workload, cores = WORKLOADS["M"], [max(os.sched_getaffinity(0))]
    contenders = [
        stage.train("train", workload, cores),
        stage.train("bare", workload, cores, "~callbacks.progress"),
    ]
    return race(contenders, _SHORT_TURNS * stage.rounds, stage.seconds / 2, PACING["M"].check_step)


def _has_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
