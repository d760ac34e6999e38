"""Steps per second of `train` beside a plain PyTorch loop: python benchmarks/speed.py

Both run on one thread, in turns. `train` runs as a command, with its supervisor, logging every
100 steps and saving every 2 seconds; its time ends when the result is stored.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset
from workloads import WORKLOADS, Workload, run_train, spread, training_seconds

STEPS = {"S": (4000, 60000), "M": (1000, 3000)}
"""For the plain loop and for `train`: a few seconds of each."""
WARM_UP_STEPS = 50


def plain_loop(workload: Workload, steps: int) -> float:
    torch.set_num_threads(1)
    model = workload.model()
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(TensorDataset(*workload.data()), workload.batch_size, shuffle=True)
    batches = (batch for _ in itertools.count() for batch in loader)
    for step, (inputs, labels) in enumerate(itertools.islice(batches, WARM_UP_STEPS + steps)):
        if step == WARM_UP_STEPS:
            began = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return steps / (time.perf_counter() - began)


def compare(workload: Workload, rounds: int, folder: Path) -> None:
    _, steps = STEPS[workload.name]
    arguments = [*workload.arguments(folder), "log_every=100", "checkpoint.every=2s"]
    run_train(folder / f"{workload.name}-compile", *arguments, "steps=1")
    plain, ours = [], []
    for number in range(rounds):
        peer = [sys.executable, __file__, "--plain", workload.name]
        plain.append(float(subprocess.check_output(peer)))
        run_dir = folder / f"{workload.name}-{number}"
        run_train(run_dir, *arguments, f"steps={steps}")
        ours.append(steps / training_seconds(run_dir))
    ratios = [fast / slow for fast, slow in zip(ours, plain, strict=True)]
    cells = [workload.name, spread(plain, ",.0f"), spread(ours, ",.0f"), spread(ratios, ".2f")]
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--plain", choices=WORKLOADS, help="run just the plain loop, once")
    options = parser.parse_args()
    if options.plain:
        print(plain_loop(WORKLOADS[options.plain], STEPS[options.plain][0]))
        return
    print("| workload | plain loop, steps/s | train, steps/s | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in [options.only] if options.only else WORKLOADS:
            compare(WORKLOADS[name], options.rounds, Path(folder))


if __name__ == "__main__":
    main()
