"""What an expert would write for each job. Each script ends by printing a line of JSON."""

import json
import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn


def fit(
    model: nn.Module,
    losses: Iterable[Tensor],
    factor: Callable[[int], float],
    clips: bool = True,
    **adamw: object,
) -> dict:
    """Take a step of fused AdamW on each loss, at `factor` times the rate."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **adamw)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    model.train()
    began = time.perf_counter()
    for loss in losses:
        loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.eval()
    return {"steps": schedule.last_epoch, "training": time.perf_counter() - began}


def ramp(steps: int, warmup: int, decaying: int) -> Callable[[int], float]:
    """A rate that rises for `warmup` steps, and falls to zero in the last `decaying`."""
    return lambda step: min((step + 1) / warmup, 1, (steps - step) / decaying)


def report(score: float, work: dict) -> None:
    print(json.dumps({"score": score, **work}))
