"""A GPT of characters, sized as in nanoGPT: python -m benchmarks.speed.experts.shakespeare TEXT"""

import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed.experts import fit, ramp, report
from benchmarks.workloads import Gpt, Language, loss_of

STEPS, BATCH, CONTEXT = 2000, 12, 64


def main(path: Path) -> None:
    torch.manual_seed(0)
    symbols, tokens = np.unique(np.frombuffer(path.read_bytes(), np.uint8), return_inverse=True)
    train, valid = torch.from_numpy(tokens).tensor_split([len(tokens) * 9 // 10])
    model = Gpt(Language("T", BATCH, context=CONTEXT, symbols=len(symbols)))

    def loss(windows: torch.Tensor) -> torch.Tensor:
        return loss_of(model(windows[:, :-1]), windows[:, 1:])

    windows = train.unfold(0, CONTEXT + 1, CONTEXT)
    epochs = -(-STEPS * BATCH // len(windows))
    order = torch.cat([torch.randperm(len(windows)) for _ in range(epochs)])
    losses = (loss(windows[rows]) for rows in order.split(BATCH)[:STEPS])
    adamw = {"lr": 3e-3, "betas": (0.9, 0.99), "weight_decay": 0.1}
    work = fit(model, losses, ramp(STEPS, 100, STEPS // 2), **adamw)
    windows = valid.unfold(0, CONTEXT + 1, CONTEXT)
    with torch.no_grad():
        total = sum(loss(chunk).item() * len(chunk) for chunk in windows.split(32))
    report(total / len(windows), work)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
